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


def pad_to(ops: TensorOps, tensor: Tensor, dim: int, size: Any) -> Tensor:
    """Lengthen a dimension with zeros."""
    amount = size - ops.shape(tensor)[dim]
    return tensor if isinstance(amount, int) and amount == 0 else ops.pad(tensor, dim, amount)


def stack(ops: TensorOps, tensors: Sequence[Tensor]) -> Tensor:
    """Join tensors of one shape along a new first dimension."""
    return ops.concat([ops.reshape(tensor, (1, *ops.shape(tensor))) for tensor in tensors])


def move_dim(ops: TensorOps, tensor: Tensor, source: int, target: int) -> Tensor:
    """Move one dimension and keep the order of the others."""
    if source == target:
        return tensor
    order = [dim for dim in range(len(tensor.shape)) if dim != source]
    order.insert(target, source)
    return ops.transpose(tensor, order)


def cut(ops: TensorOps, tensor: Tensor, dim: int, parts: int) -> Tensor:
    """Split a dimension into equal zero-padded parts, and stack them along a new first dimension."""
    shape = ops.shape(tensor)
    part = -(-shape[dim] // parts)
    padded = pad_to(ops, tensor, dim, part * parts)
    return move_dim(ops, ops.reshape(padded, (*shape[:dim], parts, part, *shape[dim + 1 :])), dim, 0)


def join(ops: TensorOps, stacked: Tensor, dim: int) -> Tensor:
    """Concatenate the parts along the first dimension in their own dimension `dim`; undoes `cut`."""
    parts, *shape = ops.shape(stacked)
    shape[dim] = shape[dim] * parts
    return ops.reshape(move_dim(ops, stacked, 0, dim), shape)


def look_up(ops: TensorOps, table: np.ndarray, index: Any, like: Tensor) -> Tensor:
    """Return one row of a table of integers, as int32. In traced code the index may be a tensor."""
    if isinstance(index, int):
        return ops.from_numpy(np.asarray(table[index], np.int32), like)
    return ops.take(ops.from_numpy(np.asarray(table, np.int32), like), ops.reshape(index, (1,)), 0)[0]
