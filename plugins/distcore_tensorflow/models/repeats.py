"""Telling the ranks' shares of a dataset from one dataset that each rank shuffles or changes at random.

Batches that differ do not show which it is. What the input holds does: shares come from other arrays, other
files or another slice. Order and random state are left out, since they differ in both cases.
"""

import collections
import dis
import functools
import inspect
import os
import re
import sys
import types
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from distcore import Runtime
from distcore.backend import is_user_code
from distcore_tensorflow import _private
from distcore_tensorflow.rows._private import choices_of

_RANDOM = re.compile(r"seed|default_rng|RandomState|^Random$|PRNGKey", re.IGNORECASE)
"""In the names of seeds, and of what takes one."""
_PLAIN = (str, bytes, int, float, np.generic, os.PathLike, range, slice)
_OPEN = ("argparse", "types")
"""The modules of Python whose objects hold a program's settings."""
_CLOSED = ("distcore", "tensorflow", "keras", "numpy", "tqdm")
_CALLED = ("__getitem__", "__iter__", "__next__", "__call__", "__len__", "on_epoch_begin", "on_epoch_end")
"""The methods that run although no code names them."""
_MOST_ELEMENTS = 1 << 24
"""Of a larger array, only some columns are compared."""
_MODULUS = 1 << 62


def held_by(data: Any) -> int:
    """Return a checksum of the examples that an input holds or names. Their order does not change it."""
    return _Search(data).checksum % _MODULUS


class _Search:
    """Follows an input to the values that its code reads."""

    def __init__(self, data: Any) -> None:
        self.checksum = 0
        self._seen: dict[int, Any] = {}
        self._names: set[str] = set()
        self._fields: list[dict[str, Any]] = []
        """Attributes and variables. Each counts once some code is found to read its name."""
        self._runtime: Runtime | None = None
        waiting = [data]
        while waiting:
            while waiting:
                waiting += self._visit(waiting.pop())
            waiting = [fields.pop(name) for fields in self._fields for name in self._names & fields.keys()]
        if self._runtime and ({"rank", "world_size"} <= self._names or "local" in self._names):
            self.checksum += self._runtime.rank  # As in ``x[rt.rank :: rt.world_size]``

    def _visit(self, value: Any) -> list[Any]:
        """Count a value, or return what it holds."""
        if isinstance(value, _PLAIN):
            self.checksum += _checksum(value)
        elif id(value) not in self._seen:
            self._seen[id(value)] = value
            return self._contents(value)
        return []

    def _contents(self, value: Any) -> list[Any]:
        if isinstance(value, tf.Tensor):
            is_readable = not tf.is_symbolic_tensor(value) and value.dtype not in (tf.variant, tf.resource)
            return [np.asarray(value)] if is_readable and value.distcore_tag is None else []
        if isinstance(value, tf.RaggedTensor | tf.SparseTensor):
            return [value.values]
        if isinstance(value, np.ndarray):
            if value.dtype.hasobject:
                return list(value.flat)
            self.checksum += _checksum_of_rows(value)
            return []
        if isinstance(value, tf.data.Dataset):
            return [choice for part in _private.parts_of_dataset(value) for choice in choices_of(part)]
        if isinstance(value, Mapping):
            return [each for key, each in value.items() if not (isinstance(key, str) and _RANDOM.search(key))]
        if isinstance(value, list | tuple | set | frozenset | collections.deque):
            return list(value)
        if isinstance(value, types.GeneratorType):
            return self._of_generator(value)
        if isinstance(value, types.FunctionType):
            cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
            variables = {name: cell.cell_contents for name, cell in cells if cell != types.CellType()}
            parameters = inspect.signature(value, follow_wrapped=False).parameters
            variables |= {name: each.default for name, each in parameters.items()}
            return self._of_code(value.__code__, variables, value.__globals__)
        if isinstance(value, types.MethodType):
            return [value.__func__, value.__self__]
        if isinstance(value, functools.partial):
            return [value.func, value.args, value.keywords]
        return self._of_object(value)

    def _of_generator(self, generator: Any) -> list[Any]:
        """Only its arguments and outer variables count. The others may hold its last batch."""
        if (frame := generator.gi_frame) is None:
            return []
        code, variables = frame.f_code, frame.f_locals
        arguments = inspect.getargs(code)
        given = {*arguments.args, arguments.varargs, arguments.varkw, *code.co_freevars}
        return self._of_code(code, {k: v for k, v in variables.items() if k in given}, frame.f_globals)

    def _of_code(self, code: types.CodeType, variables: dict[str, Any], outer: dict[str, Any]) -> list[Any]:
        names = _names_read(code)
        self._names |= names
        if is_user_code(code.co_filename):
            variables = {name: outer[name] for name in _globals_read(code) & outer.keys()} | variables
        return [variables[name] for name in names.intersection(variables)]

    def _of_object(self, value: Any) -> list[Any]:
        kind = value if isinstance(value, type) else type(value)
        package = str(kind.__module__).partition(".")[0]
        if isinstance(value, Runtime):
            self._runtime = value
        elif isinstance(value, types.ModuleType):
            if is_user_code(vars(value).get("__file__") or os.__file__):
                self._fields.append(dict(vars(value)))
        elif package == "builtins" and isinstance(value, Iterator) and "iterator" in kind.__name__:
            return list(value.__reduce__()[1:2])
        elif package in ("pandas", "torch") and kind.__name__ in ("DataFrame", "Series", "Tensor"):
            return [np.asarray(value)] if str(getattr(value, "device", "cpu")) == "cpu" else []
        elif _is_open(kind, package):
            self._fields.append(dict(getattr(value, "__dict__", {})))
            members = [pair for each in kind.__mro__ for pair in vars(each).items() if pair[0] != "__init__"]
            self._fields.append(dict(reversed(members)))
            return [each for name, each in members if name in _CALLED and inspect.isfunction(each)]
        elif isinstance(value, property | staticmethod | classmethod):
            return [value.fget if isinstance(value, property) else value.__func__]
        return []


def _is_open(kind: type, package: str) -> bool:
    """Whether the attributes of an object may say which examples are read."""
    if issubclass(kind, keras.utils.PyDataset) or kind.__name__ == "_GeneratorState":  # Of `from_generator`
        return True
    if package in sys.stdlib_module_names:
        return package in _OPEN
    return not (package in _CLOSED or package.startswith("distcore_") or issubclass(kind, keras.Layer))


def _loads(code: types.CodeType) -> Iterator[tuple[Any, str, str]]:
    """Yield the line, the instruction and the name of each variable, attribute and keyword in code."""
    for step in dis.get_instructions(code):
        value = code.co_consts[step.arg or 0] if step.opname == "KW_NAMES" else step.argval
        if "LOAD_" in step.opname or step.opname == "KW_NAMES":
            line = step.positions and step.positions.lineno
            names = value if isinstance(value, tuple) else (value,)
            yield from ((line, step.opname, name) for name in names if isinstance(name, str))
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _loads(inner)


@functools.lru_cache(1024)
def _names_read(code: types.CodeType) -> frozenset[str]:
    """A line that seeds something does not count, so a rank's number there is random state."""
    loads = list(_loads(code))
    seeding = {line for line, _, name in loads if _RANDOM.search(name)}
    return frozenset(name for line, _, name in loads if line not in seeding)


def _globals_read(code: types.CodeType) -> set[str]:
    return {name for _, instruction, name in _loads(code) if instruction == "LOAD_GLOBAL"}


def _checksum(value: Any) -> int:
    return zlib.crc32(value if isinstance(value, bytes) else str(value).encode(errors="replace"))


def _checksum_of_rows(array: np.ndarray) -> int:
    if not array.size:
        return 0
    rows = len(array) if array.ndim else 1
    width, step = array.size // rows, array.size // _MOST_ELEMENTS + 1
    if step > 1 and width > 1:
        array = array.flat[np.arange(rows)[:, None] * width + np.arange(0, width, step)]
    data = np.ascontiguousarray(array).reshape(rows, -1).view(np.uint8)
    return int(tf.fingerprint(data).numpy().view(np.uint32).sum(dtype=np.uint64))
