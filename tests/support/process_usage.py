"""What this process holds: memory, descriptors and threads. It needs glibc 2.33 or later."""

import ctypes
import gc
import os
import re
import sys
import threading
from pathlib import Path
from typing import NamedTuple

from distcore.tensors.buffers import free_idle

_LIBRARY = ctypes.CDLL(None)
_M_TRIM_THRESHOLD = -1
_COUNTS = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"


class _Mallinfo2(ctypes.Structure):
    _fields_ = [(name, ctypes.c_size_t) for name in _COUNTS.split()]


class Usage(NamedTuple):
    resident: int
    """Bytes, with the results that wait to be used again, and without the pages that glibc can release."""
    allocated: int
    """Bytes that `malloc` has given out, without those results."""
    blocks: int
    """Of Python's allocator."""
    descriptors: int
    threads: int


def release_the_ends_of_heaps():
    """`malloc_trim` skips the free end of every heap but the main thread's, and each may reach 64 MiB.

    From here on, glibc also stops raising the size from which it maps blocks one by one.
    """
    _LIBRARY.mallopt(_M_TRIM_THRESHOLD, 128 << 10)


def usage():
    gc.collect()
    _LIBRARY.malloc_trim(0)
    # Not the pages of files, which the system may drop meanwhile, hiding a leak.
    sizes = re.findall(r"(?:RssAnon|VmSwap):\s+(\d+)", Path("/proc/self/status").read_text())
    free_idle()
    _LIBRARY.mallinfo2.restype = _Mallinfo2
    heaps = _LIBRARY.mallinfo2()
    return Usage(
        1024 * sum(map(int, sizes)),
        heaps.uordblks + heaps.hblkhd,
        sys.getallocatedblocks(),
        len(os.listdir("/proc/self/fd")),
        threading.active_count(),
    )
