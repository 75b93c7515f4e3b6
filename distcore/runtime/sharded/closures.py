"""Noticing that what a compiled function reads from outside itself has changed."""

import contextlib
import dis
import functools
import inspect
import types
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import xxhash

from distcore.activity import is_user_code
from distcore.tensors import TensorOps, nest
from distcore.variables import VarWrapper

_DEPTH = 12
_PLAIN = int | float | str | np.generic | None


class Closure:
    """The numbers, strings, arrays and tensors that a function can reach by the names in its code.

    It follows globals, enclosing names, attributes, containers, and the user's functions that it meets.
    """

    def __init__(self, ops: TensorOps, function: Any) -> None:
        self._ops, self._function = ops, function
        self._names: set[str] = set()
        """The attributes and strings in the code met so far. No other attribute or key is followed."""
        self._values: list[Any] = []
        """Kept, so that no other tensor gets the identity of one."""
        self._identities: list[str | int] = []

    def remember(self) -> None:
        """Note the present values. Tracing the function may itself have changed some."""
        known = -1
        while known < len(self._names):
            known = len(self._names)
            self._values = list(self._reached(self._function, {}, 0))
        self._identities = list(map(_identity, self._values))

    def has_changed(self) -> bool:
        """Whether any differs from when it was last noted."""
        before, _kept = self._identities, self._values
        self.remember()
        return before != self._identities

    def _reached(self, value: Any, seen: dict[int, Any], depth: int) -> Iterator[Any]:
        if isinstance(value, VarWrapper):  # A stacked one is an input of the program.
            return
        if isinstance(value, _PLAIN | np.ndarray) or self._ops.is_tensor(value):
            yield value
        elif depth < _DEPTH and id(value) not in seen:
            seen[id(value)] = value
            for part in self._parts(value):
                yield from self._reached(part, seen, depth + 1)

    def _parts(self, value: Any) -> list[Any]:
        if inspect.isfunction(value):
            return self._read_by(value)
        if inspect.ismethod(value):
            return [value.__func__, value.__self__]
        if isinstance(value, functools.partial):
            return [value.func, *value.args, *value.keywords.values()]
        if isinstance(value, property):
            return [value.fget]
        if isinstance(value, Mapping):
            return [value[key] for key in sorted(self._names) if key in value] or list(value.values())
        source = vars(value).get("__file__") or __file__ if inspect.ismodule(value) else None
        if (source and not is_user_code(source)) or type(value).__module__.partition(".")[0] == "distcore":
            return []
        tables = [getattr(value, "__dict__", {}), *map(vars, type(value).__mro__[:-1])]
        found = [
            table[name] for table in tables for name in sorted({*self._names, "__call__"} & table.keys())
        ]
        for place, member in enumerate(found):
            if inspect.ismemberdescriptor(member):
                found[place] = getattr(value, member.__name__, None)
        return found + (nest.open_node(self._ops, value) or ([],))[0]

    def _read_by(self, function: types.FunctionType) -> list[Any]:
        if not is_user_code(function.__code__.co_filename):
            return [getattr(function, "__wrapped__", None)]
        read = _names_in(function.__code__)
        self._names |= read.keys
        values = [function.__globals__.get(name) for name in read.globals]
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # The name has no value yet.
                values.append(cell.cell_contents)
        return [*values, *(function.__defaults__ or ())]


class _Names(NamedTuple):
    globals: list[str]
    keys: set[str]


@functools.lru_cache(256)
def _names_in(code: types.CodeType) -> _Names:
    read = [step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"]
    keys = {*code.co_names, *(each for each in code.co_consts if isinstance(each, str))}
    for inner in map(_names_in, filter(inspect.iscode, code.co_consts)):
        read, keys = read + inner.globals, keys | inner.keys
    return _Names(read, keys)


def _identity(value: Any) -> str | int:
    if isinstance(value, np.ndarray) and not isinstance(value, np.memmap) and not value.dtype.hasobject:
        memory = np.ascontiguousarray(value).reshape(-1).view(np.uint8).data
        return f"{value.dtype} {value.shape} {xxhash.xxh3_64_hexdigest(memory)}"
    return repr(value) if isinstance(value, _PLAIN) else id(value)
