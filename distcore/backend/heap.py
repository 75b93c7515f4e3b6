"""When the C library gives freed memory back to the system. Where it is not glibc, nothing changes."""

import ctypes
import mmap
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from distcore.tensors import buffers

_LIBRARY = ctypes.CDLL(None)
_IS_GLIBC = hasattr(_LIBRARY, "gnu_get_libc_version")
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -3, -4, -8
_LARGEST_BLOCK_BYTES = 32 << 20
"""glibc's own limit. It maps larger blocks one by one."""
_LARGE_BYTES = 8 << 20
"""Above the 4 MiB of an engine's messages, which come and go too often to be paged in each time."""
_KEPT_BYTES = 2**31 - 1
_WORTH_A_TRIM_BYTES = 4 << 20


def _tune(settings: Mapping[int, int]) -> None:
    is_tuned = "glibc.malloc." in os.environ.get("GLIBC_TUNABLES", "") or any(
        f"MALLOC_{name}_" in os.environ for name in ("MMAP_MAX", "MMAP_THRESHOLD", "TRIM_THRESHOLD")
    )
    if _IS_GLIBC and not is_tuned:
        for option, value in settings.items():
            _LIBRARY.mallopt(option, value)


class Heap:
    """Allocates host memory, and tunes when this process gives it back to the system."""

    def __init__(self) -> None:
        self._needed = 0
        self._slack = 2 * _LARGEST_BLOCK_BYTES

    def trim(self) -> None:
        """Trim the heap if it has outgrown the most that earlier calls on this object found it to need.

        Whole layers come and go between shards that stay, and glibc keeps the holes that they leave. Holes
        that the next layer fills do no harm, and releasing those would have every step fault them in again.
        So if trims recur while the need stays the same, the heap may keep more, up to half of that need.
        """
        if _IS_GLIBC and _resident_bytes() > self._needed + max(self._slack, self._needed // 16):
            _LIBRARY.malloc_trim(0)
            if (resident := _resident_bytes()) <= self._needed:
                self._slack = max(self._slack, min(self._slack + _LARGEST_BLOCK_BYTES, self._needed // 2))
            self._needed = max(self._needed, resident)

    @staticmethod
    def keep_freed_memory() -> None:
        """Keep up to 2 GiB of freed memory for reuse from now on, unless the user has tuned malloc.

        A step frees what the next allocates again, and a page fault costs more than filling the page.
        """
        _tune({_M_MMAP_THRESHOLD: _LARGEST_BLOCK_BYTES, _M_TRIM_THRESHOLD: _KEPT_BYTES})

    @staticmethod
    def keep_every_block() -> None:
        """Do what `keep_freed_memory` does, for the largest blocks of the main thread's arena too."""
        Heap.keep_freed_memory()
        _tune({_M_MMAP_MAX: 0})

    @staticmethod
    def share_one_arena() -> None:
        """Have the threads that start from now on use the main thread's arena, unless the user has chosen.

        No other arena can keep a block of 64 MiB or more.
        """
        if "MALLOC_ARENA_MAX" not in os.environ:
            _tune({_M_ARENA_MAX: 1})

    @staticmethod
    def release_large_blocks() -> None:
        """From now on, unmap a large block when it is freed, unless the user has tuned the allocator.

        Each thread's arena would keep its own. The price is page faults on every new one.
        """
        _tune({_M_MMAP_THRESHOLD: _LARGE_BYTES, _M_TRIM_THRESHOLD: 2 * _LARGE_BYTES})

    @staticmethod
    def trim_after(nbytes: int) -> None:
        """Release the heap's free pages, if temporaries of this size are likely to have left many."""
        if _IS_GLIBC and nbytes >= _WORTH_A_TRIM_BYTES:
            _LIBRARY.malloc_trim(0)

    @staticmethod
    def empty(shape: Sequence[int], dtype: np.dtype[Any], *, pooled: bool = False) -> np.ndarray:
        """Return an uninitialised, aligned array. `pooled` memory is used again once it is freed."""
        return (buffers.empty_result if pooled else buffers.aligned_empty)(shape, dtype)

    @staticmethod
    def alignment(size: int) -> int:
        """Return the boundary on which a buffer of this many bytes should start."""
        return buffers.alignment(size)

    @staticmethod
    def allocate(size: int) -> tuple[int, int]:
        """Return the address of pooled bytes, and that of the C function which frees them without the GIL."""
        return buffers.allocate(size)

    @staticmethod
    def free_idle() -> int:
        """Give back the pooled memory that waits to be used again, and return its size."""
        return buffers.free_idle()


def _resident_bytes() -> int:
    try:
        return int(Path("/proc/self/statm").read_bytes().split()[1]) * mmap.PAGESIZE
    except OSError:
        return 0
