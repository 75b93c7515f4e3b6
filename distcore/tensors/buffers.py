"""The memory behind tensors."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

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
