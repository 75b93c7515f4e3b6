"""Short stand-ins for values, by which ranks tell whether they have the same."""

import contextlib
import datetime
import enum
import inspect
import numbers
import os
from typing import Any

import numpy as np
import xxhash

from distcore.tensors import Tensor, TensorOps
from distcore.tensors.dtypes import ITEM_SIZES
from distcore.tensors.fields import open_node

_SAMPLE = 4096
_OBJECT_LEVELS = 6
"""How deep the attributes of an object are followed. They may lead back to it."""
_NESTED_OBJECTS = 2
_PRINTABLE = str | bytes | numbers.Number | enum.Enum | datetime.date | datetime.time | datetime.timedelta


class Digests:
    """The part of `Training` that reduces batches and other values to something that ranks can compare."""

    ops: TensorOps

    def digest(self, value: Any) -> int:
        """Return 64 bits that depend on all values in a nest, and on the public attributes of its objects."""
        state = xxhash.xxh3_64()
        self._add(state, value, 0, 0)
        return state.intdigest()

    def fingerprint(self, tensor: Tensor) -> Any:
        """Return an array by which ranks compare a batch's tensor: only a sample, if it is on a GPU."""
        return host_values(self.ops, tensor)

    def sample(self, tensor: Tensor) -> Tensor:
        """Return a few thousand elements from all over a tensor."""
        return _sample(self.ops, tensor)

    def _add(self, state: Any, value: Any, objects: int, levels: int) -> None:
        """The value is within so many `objects`, and so many `levels` below the outermost of them."""
        ops = self.ops
        if value is None or isinstance(value, _PRINTABLE):
            state.update(repr(value).encode())
        elif isinstance(value, np.ndarray | np.generic):
            state.update(f"{value.dtype.str}{value.shape}".encode())
            if value.dtype.hasobject or value.dtype.kind == "T":
                self._add(state, value.tolist(), objects, levels)
            elif value.size:
                state.update(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data)
        elif ops.is_ragged(value):
            self._add(state, [value.flat_values, *value.nested_row_splits], 0, 0)
        elif ops.is_tensor(value):
            state.update(f"{tuple(value.shape)}".encode())
            self._add(state, None if ops.is_traced(value) else self.fingerprint(value), 0, 0)
        elif type(value) in (list, tuple) and all(type(each) in (int, float, str) for each in value):
            state.update(repr(value).encode())
        elif levels >= _OBJECT_LEVELS:
            state.update(type(value).__name__.encode())
        elif opened := open_node(ops, value):
            for key, child in zip(*opened[:2], strict=False):
                self._add(state, key, objects, levels)
                self._add(state, child, objects, levels + bool(objects))
        elif isinstance(value, set | frozenset):
            state.update(repr(sorted(repr(each) for each in value if isinstance(each, _PRINTABLE))).encode())
        elif hasattr(value, "__array_interface__"):  # Such as an image.
            self._add(state, np.asarray(value), objects, levels)
        elif isinstance(value, os.PathLike):  # The same file may have another folder on each host.
            state.update(os.fsencode(os.path.basename(value)))
        else:
            state.update(type(value).__name__.encode())
            if objects < _NESTED_OBJECTS:
                self._add(state, _public_attributes(value), objects + 1, levels)


def host_values(ops: TensorOps, tensor: Tensor) -> np.ndarray:
    """Return an ordinary tensor's elements, if possible without a copy, or a sample if it is on a GPU."""
    if not ops.on_cpu(tensor):
        return ops.to_numpy(_sample(ops, tensor))
    return ops.view(ops.operand(tensor)) if ops.dtype(tensor) in ITEM_SIZES else ops.to_numpy(tensor)


def _sample(ops: TensorOps, tensor: Tensor) -> Tensor:
    flat = ops.reshape(tensor, (-1,))
    return flat[:: (flat.shape[0] or 0) // _SAMPLE | 1]


def _public_attributes(value: Any) -> dict[str, Any]:
    """Return the data that an object stores. Private attributes are often caches, which ranks fill apart."""
    if callable(value) or inspect.ismodule(value):
        return {}
    found = dict(getattr(value, "__dict__", {}))
    for kind in type(value).__mro__:
        for name, member in vars(kind).items() if "__slots__" in vars(kind) else ():
            if inspect.ismemberdescriptor(member):
                with contextlib.suppress(AttributeError):  # The slot is empty.
                    found[name] = getattr(value, name)
    return {name: each for name, each in found.items() if not str(name).startswith("_")}
