"""Adding means, NaN in min and max, and all dtypes to a transport that supports only a few dtypes."""

from collections.abc import Callable, Collection

import numpy as np

from distcore.tensors import Tensor, TensorOps
from distcore.tensors.dtypes import FLOATS, ITEM_SIZES
from distcore.tensors.shapes import stack

Combine = Callable[[Tensor, str], Tensor]
"""Reduces a tensor over the members by "sum", "min" or "max"."""


class Widening:
    """Casts tensors to and from a transport's `dtypes`: at least float32, float64, int32 and int64."""

    def __init__(self, ops: TensorOps, dtypes: Collection[str], members: int) -> None:
        self._ops = ops
        self._dtypes = dtypes
        self._members = members

    def move(self, send: Callable[[Tensor], Tensor], tensor: Tensor) -> Tensor:
        """Send a tensor in a dtype that can travel, and convert what arrives back."""
        dtype = self._ops.dtype(tensor)
        wire = self._wire_dtype(dtype)
        return send(tensor) if wire == dtype else self._ops.cast(send(self._ops.cast(tensor, wire)), dtype)

    def reduce(self, send: Combine, tensor: Tensor, op: str, overwrite: bool = False) -> Tensor:
        """Reduce a tensor as `Group.all_reduce` does."""
        ops = self._ops
        dtype = ops.dtype(tensor)
        if op == "mean":
            # A float16 sum overflows long before the mean does.
            wide = ops.cast(tensor, "float32") if dtype == "float16" else tensor
            total = self.reduce(send, wide, "sum")
            if overwrite and total is tensor:
                total /= self._members
                return total
            return ops.cast(total / self._members, dtype)
        if op != "sum" and dtype in FLOATS:
            return self.move(lambda wire: self._extreme(send, wire, op), tensor)
        if op != "sum" and dtype == "uint64" != self._wire_dtype(dtype):
            # Shifting by 2**63 makes signed order the same as unsigned order.
            shift = ops.from_numpy(np.array(-(2**63), np.int64), tensor)
            return self.move(lambda wire: send(wire + shift, op) + shift, tensor)
        return self.move(lambda wire: send(wire, op), tensor)

    def _wire_dtype(self, dtype: str) -> str:
        if dtype in self._dtypes:
            return dtype
        if dtype in FLOATS:
            return "float32"
        return "int32" if ITEM_SIZES[dtype] < 4 else "int64"

    def _extreme(self, send: Combine, tensor: Tensor, op: str) -> Tensor:
        """Take a float min or max. Engines keep or drop a NaN by its position, so it travels as a flag."""
        ops = self._ops
        flags = ops.cast(ops.xp.isnan(tensor), ops.dtype(tensor))
        both = stack(ops, [tensor, flags if op == "max" else -flags])
        result = send(ops.transpose(both, (*range(1, len(both.shape)), 0)), op)
        values = result[..., 0]
        # Before ml_dtypes 0.7, NumPy's product of bfloat16 and a Python float is float32.
        nans = ops.cast(ops.xp.zeros_like(values) * float("nan"), ops.dtype(values))
        return ops.xp.where(result[..., 1] != 0, nans, values)


ARITHMETIC_DTYPES = (*FLOATS, "int32", "int64")
"""What every framework can add and compare."""


def combine(ops: TensorOps, own: Tensor, arrived: Tensor, op: str) -> Tensor:
    """Return the sum, the min or the max of two tensors on one device."""
    if op == "sum":
        return own + arrived
    return ops.xp.where(arrived > own if op == "max" else arrived < own, arrived, own)
