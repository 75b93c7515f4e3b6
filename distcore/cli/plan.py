"""`distcore plan`: check a plan against a model, or suggest one, without any device."""

import argparse
import math
import os
from collections.abc import Iterator, Sequence

from distcore.cli.models import parameters_of
from distcore.cli.sizes import format_size, parse_size
from distcore.cli.terminal import guarded, print_lines, table
from distcore.errors import ArgumentError, PlanError
from distcore.parallel import Layout
from distcore.parallel.keys import UNSPLIT
from distcore.parameters import Parameter
from distcore.plans import Plan
from distcore.plans.memory import OPTIMIZER_SLOTS, MemoryEstimate, memory_of
from distcore.plans.suggestion import enough_devices, suggest
from distcore.sharding.mesh import MAX_DEVICES


def add_parser(subparsers: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = subparsers.add_parser(
        "plan",
        help="check a plan against a model, or suggest one",
        usage="%(prog)s PLAN --devices N [--model MODEL] [options]",
        description="Show how a plan splits a model, and the memory that each device needs. Uses no device.",
    )
    add = parser.add_argument
    add("plan", metavar="PLAN", help="the plan file; with --suggest, the file to write, or - to print it")
    kinds = "a checkpoint or other saved weights; or a factory, package.module:function or file.py:function"
    add("--model", help=kinds)
    add("--select", default="", metavar="PART", help="the part of a checkpoint that is the model")
    add("-n", "--devices", type=int, metavar="N", help="how many devices the job has")
    add("--backend", metavar="B", help="the framework of a factory (default: the one that it imports)")
    add("--optimizer", choices=OPTIMIZER_SLOTS, default="adam", help="whose state to count (default: adam)")
    add("--memory", metavar="SIZE", help="the budget per device, such as 16GB; exit with 1 if it is exceeded")
    add("--suggest", action="store_true", help="write a starting plan that fits --memory")
    parser.set_defaults(handler=lambda arguments: guarded(lambda: _run(arguments)))


def _run(arguments: argparse.Namespace) -> int:
    devices, model = arguments.devices, arguments.model
    budget = None if arguments.memory is None else parse_size(arguments.memory)
    if devices is not None and not 1 <= devices <= MAX_DEVICES:
        raise ArgumentError(f"--devices runs from 1 to {MAX_DEVICES}, but is {devices}.")
    if arguments.suggest:
        if model is None or devices is None or budget is None:
            raise ArgumentError("--suggest needs a model, --devices and --memory, such as --memory 16GB.")
        return _suggest(arguments, model, budget)

    plan = Plan.from_file(arguments.plan)
    if devices is None and -1 not in plan.mesh.values():
        devices = math.prod(plan.mesh.values())
    # The mesh comes first, because loading a model can take a while.
    summary = _summary(plan, devices)
    if model is None:
        if budget is not None:
            raise ArgumentError("--memory needs a model to measure. Give one with --model.")
        print_lines([*summary, "", "The file is valid. Give --model to check its rules and see the memory."])
        return 0
    if devices is None:
        raise ArgumentError(f"{arguments.plan} has an axis of size -1. Give --devices N to size it.")
    parameters = parameters_of(model, arguments.backend, arguments.select)
    return _report(plan, parameters, devices, arguments.optimizer, budget)


def _suggest(arguments: argparse.Namespace, model: str, budget: int) -> int:
    path, devices, optimizer = arguments.plan, arguments.devices, arguments.optimizer
    if path != "-" and os.path.lexists(path):
        raise ArgumentError(f"{path} exists, and --suggest never overwrites. Name a new file, or - to print.")
    parameters = parameters_of(model, arguments.backend, arguments.select)
    plan = suggest(parameters, devices, budget, optimizer)
    if plan is None:
        enough = enough_devices(parameters, devices, budget, optimizer)
        remedy = f"{enough} devices would do" if enough else "More devices do not help"
        raise PlanError(
            f"Found no plan that fits {_devices(devices)} of {format_size(budget)} with {optimizer}. "
            f"{remedy}. Try more memory or a lighter --optimizer."
        )
    text = (
        f"# A starting plan for {_devices(devices)} with {format_size(budget)} each, and {optimizer}. "
        f"Activations are not counted.\n{plan.to_toml()}"
    )
    if path == "-":
        print(text, end="")
        return 0
    try:
        with open(path, "x", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        raise ArgumentError(f"{path} cannot be written: {error.strerror}.") from None
    _report(plan, parameters, devices, optimizer, budget)
    print_lines(["", f"Wrote {path}."])
    return 0


def _report(
    plan: Plan, parameters: Sequence[Parameter], devices: int, optimizer: str, budget: int | None
) -> int:
    layout = plan.apply(parameters, devices)
    memory = memory_of(plan, parameters, layout, optimizer)
    count = sum(math.prod(parameter.shape) for parameter in parameters)
    lines = [
        *_summary(plan, devices, ("model", f"{count:,} elements in {len(parameters):,} tensors")),
        "",
        *table([("parameter", "dtype", "shape", "spec", "shard", "padding"), *_rows(parameters, layout)]),
        "",
        "Memory per device. Activations are not counted.",
        *table(_memory_rows(memory, optimizer)),
    ]
    if budget is not None:
        verdict = "leaves {} of" if memory.total <= budget else "is {} over"
        lines.append(f"That {verdict.format(format_size(abs(budget - memory.total)))} {format_size(budget)}.")
    print_lines(lines)
    return int(budget is not None and memory.total > budget)


def _summary(plan: Plan, devices: int | None, *more: tuple[str, str]) -> list[str]:
    sizes = plan.mesh if devices is None else plan.mesh_over(devices).axes
    mesh = ", ".join(f"{axis} = {size}" for axis, size in sizes.items())
    rows = [
        ("mesh", mesh if devices is None else f"{mesh} ({_devices(devices)})"),
        ("batch", f"split over {', '.join(plan.batch_axes)}" if plan.batch_axes else "whole on every device"),
        ("fsdp", f"over {plan.fsdp}" if plan.fsdp else "off"),
        ("rules", str(len(plan.rules))),
    ]
    return table([*rows, *more])


def _rows(parameters: Sequence[Parameter], layout: Layout) -> Iterator[tuple[str, ...]]:
    for parameter in parameters:
        spec, shape = layout.specs[parameter.path], parameter.shape
        entries = ("+".join(spec.axes_of(dim)) or UNSPLIT for dim in range(len(shape)))
        padding = spec.padding(shape)
        yield (
            parameter.path if parameter.trainable else f"{parameter.path} (frozen)",
            parameter.dtype,
            str(list(shape)),
            f"[{', '.join(entries)}]",
            str(list(spec.shard_shape(shape))),
            str(list(padding)) if any(padding) else "none",
        )


def _memory_rows(memory: MemoryEstimate, optimizer: str) -> list[tuple[str, ...]]:
    rows = [
        ("parameters", memory.parameters, ""),
        ("gradients", memory.gradients, ""),
        ("optimizer state", memory.optimizer, optimizer),
    ]
    if memory.gathered:
        layer, size = max(memory.gathered.items(), key=lambda item: item[1])
        rows.append(("largest gathered layer", size, f"{layer}, with its gradient"))
    if memory.kept:
        rows.append(("other gathered layers", memory.kept, "kept for the backward pass"))
    return [
        (f"  {label}", format_size(size), note) for label, size, note in [*rows, ("total", memory.total, "")]
    ]


def _devices(count: int) -> str:
    return "1 device" if count == 1 else f"{count} devices"
