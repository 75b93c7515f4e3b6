"""Shape manipulations built from `TensorOps`."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from distcore.tensors.ops import Tensor, TensorOps


def static_size(ops: TensorOps, tensor: Tensor) -> int | None:
    """Return the number of elements, or None if it is known only when traced code runs."""
    shape = ops.shape(tensor)
    return math.prod(shape) if all(isinstance(size, int) for size in shape) else None


def narrow(tensor: Tensor, dim: int, start: Any, stop: Any) -> Tensor:
    """Return a range of one dimension."""
    return tensor[(*[slice(None)] * dim, slice(start, stop))]


def stack(ops: TensorOps, tensors: Sequence[Tensor]) -> Tensor:
    """Join tensors of one shape along a new first dimension."""
    return ops.concat([ops.reshape(tensor, (1, *ops.shape(tensor))) for tensor in tensors])


def look_up(ops: TensorOps, table: np.ndarray, index: Any, like: Tensor) -> Tensor:
    """Return one row of a table of integers, as int32. In traced code the index may be a tensor."""
    if isinstance(index, int):
        return ops.from_numpy(np.asarray(table[index], np.int32), like)
    return ops.take(ops.from_numpy(np.asarray(table, np.int32), like), ops.reshape(index, (1,)), 0)[0]
