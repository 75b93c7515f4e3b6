"""What is public, and a listing of it that tests/surface.txt pins. Run this file to write that anew.

A name is public if it is in the ``__all__`` of one of `MODULES`. So is each member of a public class that has
no leading underscore, unless `INTERNAL` or `ONLY` says otherwise. Everything else may change in any release.
"""

import argparse
import dis
import enum
import functools
import importlib
import inspect
import itertools
import re
from pathlib import Path

from distcore import hooks
from distcore.allreduce.spec import BUILT_IN
from distcore.cli.main import make_parser

PINNED = Path(__file__).parents[1] / "surface.txt"

FOR_USERS = (
    "distcore",
    "distcore.allreduce",
    "distcore.checkpoint",
    "distcore.cluster",
    "distcore.launch",
    "distcore.sharding",
)
FOR_PLUGINS = (
    "distcore.backend",
    "distcore.backend.checkpoints",
    "distcore.backend.draws",
    "distcore.backend.roles",
    "distcore.checkpoint.translators",
    "distcore.tensors",
    "distcore.tensors.nest",
    "distcore.tensors.totals",
    "distcore.testing",
)
MODULES = FOR_USERS + FOR_PLUGINS
"""And ``distcore_torch.ddp`` and ``distcore_torch.rows``, which need PyTorch."""

ENVIRONMENT = (
    "DISTCORE_ATTEMPT",
    "DISTCORE_BACKEND",
    "DISTCORE_CHECKS",
    "DISTCORE_COORDINATOR",
    "DISTCORE_DEVICES_PER_PROCESS",
    "DISTCORE_INTERFACE",
    "DISTCORE_LOCAL_RANK",
    "DISTCORE_LOCAL_WORLD_SIZE",
    "DISTCORE_LOG",
    "DISTCORE_RANK",
    "DISTCORE_SHARED_MEMORY",
    "DISTCORE_TOKEN",
    "DISTCORE_WORLD_SIZE",
)
INTERNAL_ENVIRONMENT = ("DISTCORE_CLUSTER", "DISTCORE_JOURNAL", "DISTCORE_REPORTS")
"""Only the launcher sets these, for processes of the same release."""

MADE_BY_DISTCORE = (
    "Case",
    "Comparison",
    "Handle",
    "Job",
    "ManualTensor",
    "Metrics",
    "Network",
    "Past",
    "Peers",
    "PendingSave",
    "Picture",
    "LastSteps",
    "PlacedVariable",
    "Reduction",
    "Report",
    "Runtime",
    "Selection",
    "Task",
    "Team",
)
"""Classes whose constructors are not public."""

INTERNAL = {
    "Backend": ("part",),
    "Case": ("failures",),
    "Collective": ("as_rounds",),
    "ManualTensor": ("stacked",),
    "Picture": ("rows", "title"),
    "Placement": ("check_automatic", "read_slice", "whole_spec", "write_slice"),
    "LastSteps": ("compare_at_close", "listen", "summaries"),
    "VarWrapper": ("placement",),
}
"""Members that only other packages of the core use."""

ONLY = {
    "Network": (
        "along",
        "call",
        "last_steps",
        "devices",
        "local_devices",
        "ops",
        "peers",
        "rank",
        "topology",
        "world",
        "world_size",
    ),
    "Peers": (
        "call",
        "can_compare",
        "compare",
        "fastest",
        "first_difference",
        "from_first",
        "index",
        "native",
        "ops",
        "over",
        "partly_shared",
        "poll",
        "shared",
        "size",
        "split",
        "topology",
        "uniform",
        "within",
        "wrapped",
    ),
    "Reduction": (
        "RESIDUAL",
        "STORED",
        "__call__",
        "algorithm",
        "compression",
        "defer",
        "delayed",
        "error_feedback",
        "for_scalars",
        "is_stateful",
        "memory",
        "op",
        "options",
        "result_dtype",
        "stateless",
        "transport",
    ),
}
"""The public members of classes that are mostly the core's own business."""

_PROTOCOLS = ("__bool__", "__call__", "__contains__", "__enter__", "__getitem__", "__iter__")


def members(kind):
    """Return the names of a class's public members, without those that it inherits from a public class."""
    exported = [each for _, each in names() if inspect.isclass(each) and each is not kind]
    found = _defined(kind) - {name for base in kind.__mro__ if base in exported for name in _defined(base)}
    found = {name for name in found if not name.startswith("_") or name in _PROTOCOLS}
    return sorted(found.intersection(ONLY.get(kind.__name__, found)) - {*INTERNAL.get(kind.__name__, ())})


@functools.cache
def names():
    """Return each public name, with its module in front, and what it stands for."""
    modules = map(importlib.import_module, MODULES)
    return [(f"{each.__name__}.{name}", getattr(each, name)) for each in modules for name in each.__all__]


def listing():
    """Return one line for each thing that a program may rely on."""
    lines, homes = [], {}
    for name, value in names():
        if inspect.isclass(value) or inspect.isfunction(value):
            if homes.setdefault(value, name) != name:
                lines.append(f"{name} is {homes[value]}")
            elif inspect.isfunction(value):
                lines.append(name + signature(value))
            else:
                lines += _class(name, value)
        else:
            lines.append(name)
    specs = [value for name, value in vars(hooks).items() if name.startswith("distcore_")]
    lines += [f"hook {spec.__name__}{signature(spec)}" for spec in specs]
    lines += [f"algorithm {name}" for name in BUILT_IN]
    lines += [f"variable {name}" for name in ENVIRONMENT]
    return [*lines, *_arguments("distcore", make_parser())]


def signature(function):
    """Return the parameters and their defaults. Annotations print differently in each Python."""
    parameters = [
        each.replace(annotation=each.empty, default=_shown(each.default))
        for each in inspect.signature(function).parameters.values()
    ]
    return str(inspect.Signature(parameters)).replace("Ellipsis", "...")


def _shown(default):
    plain = type(default) in (str, bool, int, float, type(None)) and " " not in str(default)
    return default if plain or default is inspect.Parameter.empty or default == () else ...


@functools.cache
def _defined(kind):
    found = set()
    for base in (base for base in kind.__mro__ if base.__module__.startswith("distcore")):
        found |= {name for name, value in vars(base).items() if value is not None}
        found |= set(inspect.get_annotations(base))
        if inspect.isfunction(start := vars(base).get("__init__")):
            steps = itertools.pairwise(dis.get_instructions(start))
            found |= {b.argval for a, b in steps if b.opname == "STORE_ATTR" and _loads_self(a)}
    return found


def _loads_self(instruction):
    loaded = instruction.argval  # From Python 3.13 on, one instruction may load two names.
    return (loaded[-1] if isinstance(loaded, tuple) and loaded else loaded) == "self"


def _class(name, kind):
    if not kind.__module__.startswith("distcore"):
        return [name]
    bases = [base.__name__ for base in kind.__mro__[1:] if _is_public(base)]
    is_built = kind.__name__ not in MADE_BY_DISTCORE and not issubclass(kind, BaseException | enum.Enum)
    has_own = getattr(kind.__init__, "__module__", "").startswith("distcore") or issubclass(kind, tuple)
    arguments = signature(kind) if is_built and has_own else ""
    lines = [f"{name}{arguments}" + f" < {', '.join(bases)}" * bool(bases)]
    for member in members(kind):
        value = getattr(kind, member, None)
        abstract = " abstract" * getattr(value, "__isabstractmethod__", False)
        shown = (
            re.sub(r"^\(self(, )?", "(", signature(value))
            if inspect.isroutine(value) and callable(value)
            else ""
        )
        lines.append(f"{name}.{member}{shown}{abstract}")
    return lines


def _is_public(base):
    is_error = base.__module__ == "builtins" and issubclass(base, Exception)
    return is_error or any(base is value for _, value in names())


def _arguments(command, parser):
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, inner in action.choices.items():
                yield f"command {command} {name}"
                yield from _arguments(f"{command} {name}", inner)
        elif not isinstance(action, argparse._HelpAction):
            choices = f" {{{','.join(action.choices)}}}" if action.choices else ""
            yield f"command {command} {'|'.join(action.option_strings) or action.metavar}{choices}"


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in listing()))
