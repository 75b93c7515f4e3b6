"""A local copy of the parts of remote files that are read more than once."""

import contextlib
import os
import tempfile
import threading
from typing import IO

_FREE_SHARE = 0.5
"""The copy stops growing when it, and those of other ranks, leave only this share of the free space."""


class Cache:
    """A sparse temporary file without a name, so that not even a crash leaves it behind.

    It is only a shortcut: what does not fit is downloaded again. Threads may share it.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._file: IO[bytes] | None = None
        self._length = self._least_free = 0
        self.is_full = False

    def reserve(self, size: int) -> int:
        """Return the offset at which the copy of a file starts. It takes no space until it is written."""
        with self._lock:
            start, self._length = self._length, self._length + size + -size % 4096
        return start

    def write(self, offset: int, data: memoryview) -> bool:
        """Store bytes, and return whether there was room."""
        with contextlib.suppress(OSError):
            with self._lock:
                if self._file is None and not self.is_full:
                    self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
                    self._least_free = int(_free_bytes(self._file) * _FREE_SHARE)
            file = None if self.is_full else self._file
            has_room = file and _free_bytes(file) - len(data) >= self._least_free
            if file and has_room and os.pwrite(file.fileno(), data, offset) == len(data):
                return True
        self.is_full = True
        return False

    def read_into(self, offset: int, buffer: memoryview) -> bool:
        """Fill a buffer with bytes that were stored, and return whether that succeeded."""
        try:
            return self._file is not None and os.preadv(self._file.fileno(), [buffer], offset) == len(buffer)
        except OSError:
            return False

    def close(self) -> None:
        """Give the space back."""
        file, self._file, self.is_full = self._file, None, True
        if file is not None:
            file.close()


def _free_bytes(file: IO[bytes]) -> int:
    found = os.fstatvfs(file.fileno())
    return found.f_bavail * found.f_frsize
