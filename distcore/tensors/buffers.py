"""The memory behind tensors."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from distcore.errors import ArgumentError

ALIGNMENT = 64
"""XLA and TensorFlow copy, or refuse, memory that is less aligned than this."""
HUGE_PAGE = 2 << 20
"""NumPy asks for such pages for a large array, which is quickest to fill if it starts on one."""


def alignment(size: int) -> int:
    """Return the boundary on which a buffer of this many bytes should start."""
    return HUGE_PAGE if size >= 2 * HUGE_PAGE else ALIGNMENT


def aligned_empty(shape: Sequence[int], dtype: np.dtype[Any]) -> np.ndarray:
    """Return an uninitialised C-contiguous array that starts on an `ALIGNMENT` boundary."""
    size = math.prod(shape) * dtype.itemsize
    boundary = alignment(size)
    raw = np.empty(size + boundary, np.uint8)
    return np.ndarray(shape, dtype, raw, -raw.__array_interface__["data"][0] % boundary)


def strided_range(
    start: int, shape: Sequence[int], strides: Sequence[int], item: int
) -> tuple[int, int] | None:
    """Return the addresses that a writable view spans, or None if it is empty. Strides are in bytes."""
    low, high = start, start + item
    for size, stride in zip(shape, strides, strict=True):
        if size == 0:
            return None
        if stride == 0 and size > 1:
            raise ArgumentError("it is a broadcast view, whose elements share memory")
        low, high = low + min(stride, 0) * (size - 1), high + max(stride, 0) * (size - 1)
    return low, high
