"""What a module's code could branch on, so that a change of it has the module watched again."""

import collections
import contextlib
import dis
import functools
import inspect
import itertools
import operator
import random
import sys
import types
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from distcore_torch import _private
from distcore_torch.rows import writes
from distcore_torch.rows.counts import KINDS
from distcore_torch.rows.objects import OPAQUE, PRIMITIVE
from distcore_torch.rows.tensor import Rows

_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)
_LONGEST = 256
"""The values in a longer list or dict are data, and not settings."""
_DEEPEST, _MOST_VALUES = 12, 20_000
"""Of a search. A module that leads to more keeps whole batches."""
_CONSTRUCTORS = {f"{name}Tensor" for name in ("Float", "Double", "Half", "Long", "Int", "Byte", "Bool")}
"""These refuse the kind of number that counts rows during a watched call."""
_OUTSIDE = frozenset(
    """time datetime os posix genericpath posixpath pathlib glob io _io socket subprocess threading queue
    multiprocessing itertools""".split()  # noqa: SIM905
)
"""What comes from these modules, such as the time or a file, changes while every variable stays the same."""
_NEAR = 2
_ADDING = ("append", "extend", "add")


def describe(value: Any, sizes: list[int], depth: int = 0) -> Any:
    """Return a hashable outline of a call's arguments, and collect the sizes of their tensors."""
    kind = type(value)
    if kind in PRIMITIVE:
        return value if kind is not bool else (kind, value)
    if kind is Rows:
        sizes += value.sizes()
        part = value.part
        return value.row_dim, value.owners, part.ndim, part.dtype, part.requires_grad, bool(value.numbers)
    if isinstance(value, Tensor):
        sizes += () if value.is_nested else value.shape
        return value.ndim, value.dtype
    if kind in KINDS:
        return kind, value.owners
    if isinstance(value, OPAQUE):
        return kind
    if depth > _DEEPEST or len(sizes) > _MOST_VALUES:
        return object()  # It equals nothing, so each call is watched.
    if isinstance(value, tuple | list):
        return kind, *(describe(each, sizes, depth + 1) for each in value[:_LONGEST])
    if isinstance(value, Mapping):
        return kind, *((key, describe(each, sizes, depth + 1)) for key, each in value.items())
    fields = {} if _is_library(kind) else getattr(value, "__dict__", {})
    sizes += [0] * len(fields)  # Counted, which bounds the work on a web of objects.
    return kind, *(describe(each, sizes, depth + 1) for each in fields.values())


def is_hooked(module: nn.Module) -> bool:
    """Whether the program has a hook inside a module, which must see whole batches."""
    inner = [None, *itertools.islice(module.modules(), 1, None)] if next(module.children(), None) else []
    hooks = (hook for each in inner for table in _private.module_hook_tables(each) for hook in table.values())
    return not all(map(is_bookkeeping, hooks))


def is_bookkeeping(code: Any) -> bool:
    """Whether a hook or an autograd function only follows the passes, as FSDP2's do."""
    namespace = getattr(getattr(code, "func", code), "__module__", None) or ""
    return namespace.startswith(
        ("torch.distributed.", "torch.nn.modules.", "torch.utils.", "distcore.", "distcore_torch.")
    )


class Settings:
    """The attributes and hooks of a module and of those within it, and the variables that their code names.

    Near the module every field of an object counts. Further away, only those whose names the code has.

    Attributes:
        is_opaque: Whether a watched call could miss something: the draws of a random generator among them, a
            look at the clock, a file or the environment, or what lies beyond the limits of the search.
        generators: The random generators among them.
    """

    def __init__(self, module: nn.Module, reads_tensors: bool = True) -> None:
        self.is_opaque = False
        self.generators: list[Any] = []
        self._views: list[Any] = [table.values() for table in _private.module_hook_tables(None)]
        self._named: dict[tuple[int, str], Any] = {}
        self._cells: list[types.CellType] = []
        self._tensors: list[weakref.ref[Tensor]] = []
        """Those that are no parameters. A watched call compares them between the ranks."""
        self._seen: set[int] = set(map(id, module.modules()))
        self._read_names: set[str] = set()
        self._outside = {"open", "input"}
        """The names of what comes from `_OUTSIDE`."""
        self._added_to: set[str] = set()
        self._names_of: dict[int, set[str]] = collections.defaultdict(set)
        """Under which each list or set was found."""
        self._far: list[tuple[Mapping[Any, Any], int]] = []
        self._attributes = [(vars(each), dict(vars(each))) for each in module.modules()]
        for each in module.modules():
            tables: list[Any] = [_private.child_table(each), *_private.module_hook_tables(each)]
            self._views += [table.values() for table in tables]
            self._add_class(type(each))
            if not isinstance(each, _private.BatchNorm):
                self._tensors += map(weakref.ref, each.buffers(recurse=False))
            for name, value in vars(each).items():
                if not _private.is_bookkeeping(name) and not name.startswith("__"):
                    self._add(value, 0, name)
        self._add_far_fields()
        self.is_opaque |= not self._read_names.isdisjoint(_CONSTRUCTORS | self._outside)
        self._contents = [list(view) for view in self._views]
        self._values = self._variables()
        self._versions = self._tensor_versions() if reads_tensors else []

    def settle(self) -> None:
        """After the watched call, leave out its notes: lists only added to, and attributes only set."""
        views = [
            (view, before)
            for view, before in zip(self._views, self._contents, strict=True)
            if not (isinstance(view, list | set) and self._is_only_added_to(view))
        ]
        for current, before in self._attributes:
            changed = {name for name, value in current.items() if before.get(name, self) is not value}
            notes = changed - self._read_names
            view = _Without(current, notes) if notes else current.values()
            views.append((view, list(_Without(before, notes))))
        self._views = [view for view, _ in views]
        self._values += [value for _, before in views for value in before]
        self._attributes, self._contents, self._far = [], [], []

    def hold(self) -> bool:
        """Whether all are the objects that they were, and no tensor has changed in place."""
        if any(
            now not in (None, then) for now, then in zip(self._tensor_versions(), self._versions, strict=True)
        ):
            return False
        values = self._variables()
        values += itertools.chain.from_iterable(self._views)
        return len(values) == len(self._values) and all(map(operator.is_, values, self._values))

    def only_read(self) -> contextlib.AbstractContextManager[None]:
        """Return the scope of a call that treats each row alone."""
        return writes.only_reading(each() for each in self._tensors)

    def _tensor_versions(self) -> list[Any]:
        with _private.unseen():
            return [None if (tensor := each()) is None else _state(tensor) for each in self._tensors]

    def _is_only_added_to(self, collection: Any) -> bool:
        names = self._names_of[id(collection)]
        return all(names) and self._read_names.isdisjoint(names) and names <= self._added_to

    def _variables(self) -> list[Any]:
        values = [table.get(name) for (_, name), table in self._named.items()]
        return values + [cell.cell_contents for cell in self._cells]

    def _add(self, value: Any, depth: int, name: Any = "") -> None:
        if isinstance(value, list | set):
            self._names_of[id(value)].add(name if isinstance(name, str) else "")
        if type(value) is Tensor:
            self._tensors.append(weakref.ref(value))
        if type(value) in PRIMITIVE or isinstance(value, Tensor):
            return
        if isinstance(name, str) and name and _package(value) in _OUTSIDE:
            self._outside.add(name)
        if id(value) in self._seen:
            return
        self._seen.add(id(value))
        if isinstance(value, _GENERATORS) or depth > _DEEPEST or len(self._seen) > _MOST_VALUES:
            self.is_opaque = True
            self.generators += [value] if isinstance(value, _GENERATORS) else []
        elif isinstance(value, type):
            self._seen.remove(id(value))
            self._add_class(value)
        elif isinstance(value, types.FunctionType):
            self._add_function(value)
        elif (parts := _parts_of_callable(value)) is not None:
            for part in parts:
                self._add(part, max(depth, _NEAR))
        elif isinstance(value, list | tuple | set):
            self._add_all(value, zip(itertools.repeat(""), value), depth)
        elif isinstance(value, types.ModuleType):
            if not _is_installed(value):
                self._far.append((vars(value), depth))
        elif isinstance(value, nn.Module) or not _is_library(type(value)):
            self._add_class(type(value))
            fields = _fields(value)
            is_near = depth < _NEAR and hasattr(value, "__dict__") and not isinstance(value, nn.Module)
            if len(fields) <= _LONGEST and (isinstance(value, dict) or is_near):
                self._add_all(fields.values(), fields.items(), depth)
            else:
                self._far.append((fields, depth))

    def _add_all(self, view: Any, items: Iterable[tuple[Any, Any]], depth: int) -> None:
        if len(view) <= _LONGEST:
            self._views.append(view)
            for name, each in list(items):
                self._add(each, depth + 1, name)

    def _add_far_fields(self) -> None:
        """What is found may have code with further names, so this goes on until nothing is new."""
        count = -1
        while count != (count := len(self._named)):
            for fields, depth in self._far:
                for name in sorted(self._read_names.intersection(list(fields))):
                    if (id(fields), name) not in self._named:
                        self._named[id(fields), name] = fields
                        self._add(fields[name], max(depth + 1, _NEAR), name)

    def _add_class(self, kind: type) -> None:
        for each in kind.__mro__:
            if id(each) not in self._seen and not _is_library(each) and each.__module__ != "builtins":
                self._seen.add(id(each))
                self._far.append((vars(each), _NEAR))
                for name, value in vars(each).items() if issubclass(kind, nn.Module) else ():
                    if isinstance(value, types.FunctionType) and name != "__init__":
                        self._add(value, 0)
                for name in ("__call__", "__getattr__", "__getitem__", "__bool__", "__len__"):
                    self._add(vars(each).get(name), _NEAR)

    def _add_function(self, function: Any) -> None:
        function = inspect.unwrap(function)
        if not isinstance(function, types.FunctionType) or _is_library(function):
            return
        code, variables = function.__code__, function.__globals__
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if cell != types.CellType():  # It is not empty.
                self._cells.append(cell)
                self._add(cell.cell_contents, 0, name)
        for default in function.__defaults__ or ():
            self._add(default, 0)
        names = _names(code)
        self._read_names |= names.read
        self._added_to |= names.added_to
        self.is_opaque |= not _OUTSIDE.isdisjoint(names.imported)
        for name in sorted(names.of_globals & variables.keys()):
            self._named[id(variables), name] = variables
            self._add(value := variables[name], 0, name)
            for inner in names.read & vars(value).keys() if isinstance(value, types.ModuleType) else ():
                if type(vars(value)[inner]) in PRIMITIVE:
                    self._named[id(value), inner] = vars(value)


def generators_in(module: nn.Module) -> list[Any]:
    """Return the random generators among a module's `Settings`."""
    return Settings(module, reads_tensors=False).generators


class _Without:
    """The values of a dict as they are when read, but for some keys."""

    def __init__(self, table: dict[str, Any], keys: set[str]) -> None:
        self._table, self._keys = table, keys

    def __iter__(self) -> Iterator[Any]:
        return (value for key, value in self._table.items() if key not in self._keys)


def _state(tensor: Tensor) -> Any:
    return (
        writes.state_of(tensor, follows_devices=True) if type(tensor) is Tensor else _private.version(tensor)
    )


def _fields(value: Any) -> Mapping[Any, Any]:
    return value if isinstance(value, dict) else getattr(value, "__dict__", {})


def _parts_of_callable(value: Any) -> list[Any] | None:
    if isinstance(value, types.MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, functools.partial):
        return [value.func, *value.args, *value.keywords.values()]
    if isinstance(value, staticmethod | classmethod):
        return [value.__func__]
    return [value.fget] if isinstance(value, property) else None


def _package(value: Any) -> str:
    """Return the name of the package that a Python module, function, class or object comes from."""
    if isinstance(value, types.ModuleType):
        return value.__name__.partition(".")[0]
    is_code = isinstance(value, type | types.FunctionType | types.BuiltinFunctionType)
    return str((value if is_code else type(value)).__module__).partition(".")[0]


def _is_installed(module: types.ModuleType) -> bool:
    """Whether a Python module comes with Python or from a package, and so is no part of the program."""
    path = vars(module).get("__file__") or sys.base_prefix
    return module.__name__ != "__main__" and ("-packages" in path or path.startswith(sys.base_prefix))


def _is_library(code: Any) -> bool:
    """Whether code is from a library that keeps a model's settings in its modules, not in globals."""
    package = (code.__module__ or "").partition(".")[0]
    if package in sys.stdlib_module_names:
        return package not in ("argparse", "types", "collections", "builtins") or not isinstance(code, type)
    return package in ("torch", "numpy", "distcore", "distcore_torch") or (
        package == "transformers" and not isinstance(code, type)
    )


class _Names(NamedTuple):
    """What code loads, other than its local variables. Its strings count, since ``getattr`` takes those."""

    read: set[str]
    added_to: set[str]
    of_globals: set[str]
    imported: set[str]


@functools.lru_cache(4096)
def _names(code: types.CodeType) -> _Names:
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    found = _Names(set(), set(), set(), set())
    for step, following in itertools.pairwise(steps):
        if step.opname.startswith("LOAD_") and "FAST" not in step.opname and isinstance(step.argval, str):
            is_addition = following.opname in ("LOAD_METHOD", "LOAD_ATTR") and following.argval in _ADDING
            (found.added_to if is_addition else found.read).add(step.argval)
            if step.opname == "LOAD_GLOBAL":
                found.of_globals.add(step.argval)
        elif step.opname == "IMPORT_NAME":
            found.imported.add(step.argval.partition(".")[0])
    for inner in (_names(each) for each in code.co_consts if isinstance(each, types.CodeType)):
        for ours, theirs in zip(found, inner, strict=True):
            ours |= theirs
    return found
