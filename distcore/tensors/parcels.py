"""Examples as bytes, for another rank.

A parcel is JSON followed by raw arrays. Unlike a pickle it cannot import or call anything: the only classes
that it may name are named tuples, dataclasses and `UserDict`s of modules that the reader has loaded.
"""

import collections
import dataclasses
import json
import pathlib
import sys
from typing import Any

import numpy as np

from distcore.errors import ArgumentError
from distcore.tensors import TensorOps
from distcore.tensors.dtypes import ITEM_SIZES, numpy_dtype

_PLAIN = frozenset({type(None), bool, int, float, str})
_SEQUENCES = {"list": list, "tuple": tuple}
_MAPPINGS = {"dict": dict, "OrderedDict": collections.OrderedDict}
_HEAD = 8


class Unsendable(ArgumentError):
    """A value that no parcel can hold."""


def pack(ops: TensorOps, value: Any) -> np.ndarray:
    """Return a nest as a vector of bytes."""
    writer = _Writer(ops)
    text = json.dumps(writer.describe(value)).encode()
    head = np.frombuffer(len(text).to_bytes(_HEAD) + text, np.uint8)
    return np.concatenate([head, *writer.buffers])


def unpack(ops: TensorOps, parcel: np.ndarray) -> Any:
    """Undo `pack`."""
    end = _HEAD + int.from_bytes(parcel[:_HEAD].tobytes())
    return _ParcelReader(ops, parcel[end:]).build(json.loads(parcel[_HEAD:end].tobytes()))


def _find_class(module: str, name: str) -> Any:
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    is_record = isinstance(found, type) and (
        dataclasses.is_dataclass(found)
        or issubclass(found, collections.UserDict)
        or (issubclass(found, tuple) and hasattr(found, "_fields"))
    )
    if not is_record:
        raise Unsendable(f"a {name} cannot be sent to another rank")
    return found


class _Writer:
    def __init__(self, ops: TensorOps) -> None:
        self._ops = ops
        self._tensor_type: type | None = None
        self.buffers: list[np.ndarray] = []

    def describe(self, value: Any) -> Any:
        kind = type(value)
        if kind in _PLAIN:
            return value
        if kind in _SEQUENCES.values():
            is_flat = _PLAIN.issuperset(map(type, value))
            return [kind.__name__, list(value if is_flat else map(self.describe, value))]
        if kind in _MAPPINGS.values():
            return [kind.__name__, [[self.describe(key), self.describe(each)] for key, each in value.items()]]
        if kind is bytes:
            return ["bytes", self._store(np.frombuffer(value, np.uint8))]
        if isinstance(value, pathlib.Path):
            return ["path", str(value)]
        if kind in (np.ndarray, np.memmap) or isinstance(value, np.generic):
            return ["scalar" if isinstance(value, np.generic) else "array", self._store(np.asarray(value))]
        if self._is_plain_tensor(value):
            return ["tensor", self._store(self._ops.to_numpy(value))]
        if issubclass(kind, getattr(sys.modules.get("PIL.Image"), "Image", ())) and value.palette is None:
            return [
                "image",
                [value.mode, value.size, self.describe(value.tobytes()), self.describe(value.info)],
            ]
        name = kind.__module__, kind.__qualname__
        has_state = isinstance(value, tuple) or (hasattr(value, "__dict__") and not isinstance(value, dict))
        if _find_class(*name) is not kind or not has_state:
            raise Unsendable(f"a {kind.__name__} cannot be sent to another rank")
        return ["record", [*name, self.describe(list(value) if isinstance(value, tuple) else vars(value))]]

    def _is_plain_tensor(self, value: Any) -> bool:
        ops = self._ops
        if not (ops.is_tensor(value) and ops.on_cpu(value) and ops.dtype(value) in ITEM_SIZES):
            return False
        self._tensor_type = self._tensor_type or type(ops.from_numpy(np.zeros(1, np.float32)))
        return type(value) is self._tensor_type and ops.entries(value) is None

    def _store(self, array: np.ndarray) -> list[Any]:
        if array.dtype.name not in ITEM_SIZES and array.dtype.kind not in "cSUMm":
            raise Unsendable(f"an array of {array.dtype} cannot be sent to another rank")
        self.buffers.append(np.frombuffer(array.tobytes(), np.uint8))
        is_named = array.dtype.name in ITEM_SIZES and array.dtype.isnative
        return [array.dtype.name if is_named else array.dtype.str, array.shape, array.nbytes]


class _ParcelReader:
    def __init__(self, ops: TensorOps, raw: np.ndarray) -> None:
        self._ops = ops
        self._raw = raw

    def build(self, described: Any) -> Any:
        if type(described) is not list:
            return described
        kind, content = described
        if kind in _SEQUENCES:
            return _SEQUENCES[kind](map(self.build, content))
        if kind in _MAPPINGS:
            return _MAPPINGS[kind]((self.build(key), self.build(each)) for key, each in content)
        if kind == "path":
            return pathlib.Path(content)
        if kind == "image":
            image = sys.modules["PIL.Image"].frombytes(content[0], tuple(content[1]), self.build(content[2]))
            image.info = self.build(content[3])
            return image
        if kind == "record":
            found, state = _find_class(*content[:2]), self.build(content[2])
            if issubclass(found, tuple):
                return tuple.__new__(found, state)
            vars(record := object.__new__(found)).update(state)
            return record
        array = self._take(*content)
        if kind == "tensor":
            return self._ops.from_numpy(array)
        return array.tobytes() if kind == "bytes" else array[()] if kind == "scalar" else array

    def _take(self, name: str, shape: list[int], nbytes: int) -> np.ndarray:
        raw, self._raw = self._raw[:nbytes], self._raw[nbytes:]
        dtype = numpy_dtype(name) if name in ITEM_SIZES else np.dtype(name)
        return (np.frombuffer(raw, dtype).copy() if nbytes else np.zeros(shape, dtype)).reshape(shape)
