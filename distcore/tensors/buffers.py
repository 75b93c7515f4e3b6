"""The memory behind tensors. That of the results of collectives is pooled, and used again once freed."""

import ctypes
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

try:
    import distcore.tensors._pool as _pool
except ImportError:
    _COMPILED = False
else:
    _COMPILED = True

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


def empty_result(shape: Sequence[int], dtype: np.dtype[Any]) -> np.ndarray:
    """Return what `aligned_empty` does, in pooled memory."""
    if not _COMPILED:
        return aligned_empty(shape, dtype)
    size = math.prod(shape) * dtype.itemsize
    boundary = alignment(size)
    block: Any = _pool.Block(size + boundary)
    return np.ndarray(shape, dtype, block, -block.address % boundary)


def allocate(size: int) -> tuple[int, int]:
    """Return the address of some bytes, and that of the C function which frees them without the GIL."""
    if _COMPILED:
        return _pool.allocate(size), _pool.RELEASE
    library = ctypes.CDLL(None)
    library.malloc.restype = ctypes.c_void_p
    if not (address := library.malloc(ctypes.c_size_t(size))):
        raise MemoryError(f"There is no room for {size} bytes.")
    return address, ctypes.cast(library.free, ctypes.c_void_p).value or 0


def free_idle() -> int:
    """Give back the memory that waits to be used again, and return its size."""
    return _pool.empty() if _COMPILED else 0
