"""What a module's code could branch on, so that a change of it has the module watched again."""

import dis
import functools
import inspect
import itertools
import operator
import random
import types
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from distcore_torch.rows import _private
from distcore_torch.rows.counts import KINDS
from distcore_torch.rows.objects import OPAQUE, PRIMITIVE
from distcore_torch.rows.tensor import Rows

_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)
_LONGEST = 256
"""The values in a longer list or dict are data, and not settings."""


def describe(value: Any, sizes: list[int], depth: int = 0) -> Any:
    """Return a hashable outline of a call's arguments, and collect the sizes of their tensors."""
    kind = type(value)
    if kind in PRIMITIVE:
        return value if kind is not bool else (kind, value)
    if kind is Rows:
        sizes += value.sizes()
        return (
            value.row_dim,
            value.owners,
            value.ndim,
            value.dtype,
            value.part.requires_grad,
            bool(value.numbers),
        )
    if isinstance(value, Tensor):
        sizes += () if value.is_nested else value.shape
        return value.ndim, value.dtype
    if kind in KINDS:
        return kind, value.owners
    if depth > 3 or isinstance(value, OPAQUE):
        return kind
    if isinstance(value, tuple | list):
        return kind, *(describe(each, sizes, depth + 1) for each in value[:_LONGEST])
    if isinstance(value, Mapping):
        return kind, *((key, describe(each, sizes, depth + 1)) for key, each in value.items())
    fields = getattr(value, "__dict__", {}).values()
    return kind, *(
        describe(each, sizes) for each in fields if type(each) in PRIMITIVE or isinstance(each, Tensor)
    )


def is_hooked(module: nn.Module) -> bool:
    """Whether the program has a hook inside a module, which must see whole batches."""
    inner = [None, *itertools.islice(module.modules(), 1, None)] if next(module.children(), None) else []
    hooks = (hook for each in inner for table in _private.hook_tables(each) for hook in table.values())
    return not all(map(is_bookkeeping, hooks))


def is_bookkeeping(code: Any) -> bool:
    """Whether a hook or an autograd function only follows the passes, as FSDP2's do."""
    home = getattr(getattr(code, "func", code), "__module__", None) or ""
    return home.startswith(
        ("torch.distributed.", "torch.nn.modules.", "torch.utils.", "distcore.", "distcore_torch.")
    )


class Settings:
    """The attributes and hooks of a module and of those within it, and the variables that their code names.

    Attributes:
        may_draw: Whether a random generator is among them, whose draws nothing would show.
    """

    def __init__(self, module: nn.Module) -> None:
        self.may_draw = False
        self._views: list[Any] = [table.values() for table in _private.hook_tables(None)]
        self._named: dict[tuple[int, str], Any] = {}
        self._cells: list[types.CellType] = []
        self._seen: set[int] = set()
        self._read_names: set[str] = set()
        self._attributes = [(vars(each), dict(vars(each))) for each in module.modules()]
        for each in module.modules():
            tables: list[Any] = [_private.children_table(each), *_private.hook_tables(each)]
            self._views += [table.values() for table in tables]
            self._add_class(type(each))
            for name, value in vars(each).items():
                if not _private.is_bookkeeping(name) and not name.startswith("__"):
                    self._add(value, 2)
        self._contents = [list(view) for view in self._views]
        self._values = self._variables()

    def settle(self) -> None:
        """After the watched call, leave out its notes: lists that it added to, and attributes only set."""
        views = [
            (view, before)
            for view, before in zip(self._views, self._contents, strict=True)
            if not (isinstance(view, list | set) and len(view) > len(before))
        ]
        for current, before in self._attributes:
            changed = {name for name, value in current.items() if before.get(name, self) is not value}
            notes = changed - self._read_names
            view = _Without(current, notes) if notes else current.values()
            views.append((view, list(_Without(before, notes))))
        self._views = [view for view, _ in views]
        self._values += [value for _, before in views for value in before]
        self._attributes, self._contents = [], []

    def hold(self) -> bool:
        """Whether all are the objects that they were."""
        values = self._variables()
        values += itertools.chain.from_iterable(self._views)
        return len(values) == len(self._values) and all(map(operator.is_, values, self._values))

    def _variables(self) -> list[Any]:
        values = [table.get(name) for (_, name), table in self._named.items()]
        return values + [cell.cell_contents for cell in self._cells]

    def _add(self, value: Any, depth: int) -> None:
        if type(value) in PRIMITIVE or id(value) in self._seen:
            return
        self._seen.add(id(value))
        self.may_draw |= isinstance(value, _GENERATORS)
        if isinstance(value, types.FunctionType):
            self._add_function(value)
        elif depth and not isinstance(value, OPAQUE) and not _is_library(type(value)):
            view = value if isinstance(value, list | tuple | set) else _fields(value).values()
            if len(view) <= _LONGEST:
                self._views.append(view)
                for each in view:
                    self._add(each, depth - 1)

    def _add_class(self, kind: type) -> None:
        for each in kind.__mro__:
            if id(each) not in self._seen and not _is_library(each) and each is not object:
                self._seen.add(id(each))
                for name, value in vars(each).items():
                    if isinstance(value, types.FunctionType) and name != "__init__":
                        self._add(value, 0)
                    elif type(value) in PRIMITIVE and not name.startswith("__"):
                        self._named[id(each), name] = vars(each)

    def _add_function(self, function: Any) -> None:
        function = inspect.unwrap(function)
        if not isinstance(function, types.FunctionType) or _is_library(function):
            return
        for cell in function.__closure__ or ():
            if cell != types.CellType():  # It is not empty.
                self._cells.append(cell)
                self._add(cell.cell_contents, 2)
        names, variables = _names(function.__code__), function.__globals__
        self._read_names |= names
        for name in names & variables.keys():
            self._named[id(variables), name] = variables
            if not isinstance(value := variables[name], types.ModuleType):
                self._add(value, 2)
                continue
            for inner in names & vars(value).keys():
                if type(vars(value)[inner]) in PRIMITIVE:
                    self._named[id(value), inner] = vars(value)


class _Without:
    """The values of a dict as they are when read, but for some keys."""

    def __init__(self, table: dict[str, Any], keys: set[str]) -> None:
        self._table, self._keys = table, keys

    def __iter__(self) -> Iterator[Any]:
        return (value for key, value in self._table.items() if key not in self._keys)


def _fields(value: Any) -> Mapping[Any, Any]:
    return value if isinstance(value, dict) else getattr(value, "__dict__", {})


def _is_library(code: Any) -> bool:
    """These keep a model's settings in its modules, and much that changes elsewhere."""
    package = (code.__module__ or "").partition(".")[0]
    return package in ("torch", "distcore", "distcore_torch", "logging", "functools", "threading") or (
        package == "transformers" and not isinstance(code, type)
    )


@functools.lru_cache(4096)
def _names(code: types.CodeType) -> frozenset[str]:
    """Return the names that code reads, and its strings, which it may give to ``getattr``."""
    loads = (step.argval for step in dis.get_instructions(code) if step.opname.startswith("LOAD_"))
    inner = (_names(each) for each in code.co_consts if isinstance(each, types.CodeType))
    return frozenset(name for name in loads if isinstance(name, str)).union(*inner)
