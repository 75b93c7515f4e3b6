"""The `VarWrapper` that `rt.variable` and `rt.wrap` return: a framework's variable and its spec."""

import inspect
from collections.abc import Sequence
from typing import Any

import numpy as np

from distcore.errors import ShardingError
from distcore.sharding import ShardingSpec, Tiled
from distcore.sharding.tiled import Tiling
from distcore.tensors import Tensor
from distcore.tensors.dtypes import FLOATS, numpy_dtype
from distcore.variables.storage import Storage, Write
from distcore.variables.wrapper import Placement, UnsupportedAttributeError, VarWrapper

_OF_THE_VALUE = ("ndim", "size", "numel", "numpy", "sum", "mean", "min", "max", "std", "var", "norm", "T")
"""Attributes that come from the value where the native variable is padded, so that they leave that out."""


class PlacedVariable(VarWrapper):
    """Wraps a framework's variable, and reshards each value to its spec before the backend writes it."""

    def __init__(self, placement: Placement, storage: Storage, tiling: Tiling | None) -> None:
        """`tiling` is None for an ordinary variable, of which each process has its own."""
        self.placement = placement
        self._storage = storage
        self._tiling = tiling
        self.element_type = placement.ops.dtype(storage.read())

    @property
    def raw_var(self) -> Any:
        return self._storage.raw

    @property
    def shape(self) -> tuple[int, ...]:
        return self._tiling.shape if self._tiling else tuple(self.raw_var.shape)

    @property
    def spec(self) -> ShardingSpec:
        return self._tiling.spec if self._tiling else self.placement.whole_spec(len(self.shape))

    def value(self) -> Any:
        self.placement.check_automatic("Reading a variable that is not stacked")
        native = self._storage.read()
        return self.placement.pack(native, self._tiling) if self._tiling else native

    def write(self, value: Any, how: Write, read_value: bool) -> Any:
        self.placement.check_automatic("Writing a variable that is not stacked")
        value = checked_value(self, value, self.shape)
        ops = self.placement.ops
        if self._tiling:
            self.placement.check_same(how.update, value, self._tiling.spec)
            value = self.placement.unpack(self.placement.shard(value, self._tiling.spec))[0]
        elif isinstance(value, Tiled) or (ops.is_tensor(value) and ops.is_global(value)):
            raise ShardingError(
                "The value is sharded and the variable is not. Gather it, or reshard the variable."
            )
        elif not ops.is_tensor(value):
            value = ops.from_numpy(value, self._storage.read())
        result = self._storage.write(value, how)
        return self.value() if read_value else result

    def reshard(self, spec: ShardingSpec) -> None:
        value = self.value()
        native, tiling = self.placement.unpack(self.placement.shard(value, spec))
        if native is None or self.placement.ops.is_traced(native):
            raise ShardingError(
                "A variable is resharded outside traced code, and only on the ranks of its mesh."
            )
        if spec.mesh.axis_size(spec.unused_axes) > 1:  # Without replicas, each rank may keep its own part.
            self.placement.check_same("reshard", value, spec)
        self._storage.replace(native)
        self._tiling = tiling

    def after(self, results: Sequence[Any], value: Tensor) -> Tensor:
        natives = [result.storage if isinstance(result, Tiled) else result for result in results]
        return self._storage.after(natives, value)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or tuple(self.raw_var.shape) == self.shape:
            return super().__getattr__(name)
        if name in _OF_THE_VALUE:
            return getattr(self.as_tensor(), name)
        if inspect.isroutine(attribute := super().__getattr__(name)):
            raise UnsupportedAttributeError(
                f"{name} would work on the variable's padded or reshaped storage. Call it on as_tensor() for "
                "the value, or on raw_var for the storage."
            )
        return attribute


def checked_value(variable: VarWrapper, value: Any, shape: tuple[int, ...]) -> Any:
    """Return a tensor or an array that fits a variable. Host values are converted, and numbers broadcast."""
    ops, dtype = variable.placement.ops, variable.element_type
    if isinstance(value, VarWrapper):
        value = value.value()
    if isinstance(value, np.ndarray | np.generic) or not (isinstance(value, Tiled) or ops.is_tensor(value)):
        array = np.asarray(value)
        if array.dtype.kind in "iu" and numpy_dtype(dtype).kind in "iu":
            _check_range(array, dtype)
            array = array.astype(dtype, copy=False)
        lossy = dtype not in FLOATS and not np.can_cast(array.dtype, numpy_dtype(dtype), "same_kind")
        if lossy or not (array.dtype.kind in "biu" or array.dtype.name in FLOATS):
            raise ShardingError(f"The variable is {dtype} and the value is {array.dtype}. Convert the value.")
        array = array.astype(numpy_dtype(dtype), copy=False)
        value = np.broadcast_to(array, shape) if array.ndim == 0 else array
    elif (given := variable.placement.dtype(value)) != dtype:
        raise ShardingError(f"The variable is {dtype} and the value is {given}. Convert the value.")
    if tuple(value.shape) != shape:
        raise ShardingError(f"The variable takes values of shape {shape}, not {tuple(value.shape)}.")
    return value


def _check_range(array: np.ndarray, dtype: str) -> None:
    limits = np.iinfo(dtype)
    for number in (int(array.min(initial=0)), int(array.max(initial=0))):
        if not limits.min <= number <= limits.max:
            raise ShardingError(f"The variable is {dtype}, which cannot hold {number}. Use a wider dtype.")
