"""A local copy of the parts of remote files that are read more than once."""

import bisect
import contextlib
import errno
import os
import shutil
import tempfile
import threading
from collections import defaultdict
from typing import IO, NamedTuple

from distcore.errors import CheckpointError

_FREE_SHARE = 0.5
"""The copy stops growing when it, and those of other ranks, leave only this share of the free space."""


class _Extent(NamedTuple):
    """A range of a remote file, and its position in the copy."""

    start: int
    stop: int
    position: int


class Cache:
    """A temporary file without a name, so that not even a crash leaves it behind. Threads may share it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._file: IO[bytes] | None = None
        self._extents: dict[str, list[_Extent]] = defaultdict(list)
        """By URL, in order. None lies within another."""
        self._length = self._least_free = 0
        self.is_full = False
        self.is_required = False
        """Whether every download must be kept. Otherwise, what does not fit is downloaded again."""

    def has(self, url: str, start: int, stop: int) -> bool:
        """Whether a range, which is not empty, can be read without a request."""
        return bool(self._find(url, start, stop))

    def read_into(self, url: str, start: int, buffer: memoryview) -> bool:
        """Fill a buffer with bytes that were stored, and return whether that succeeded."""
        with contextlib.suppress(OSError):
            count = sum(
                os.preadv(self._opened(), [buffer[part.start - start : part.stop - start]], part.position)
                for part in self._find(url, start, start + len(buffer))
            )
            return count == len(buffer)
        return False

    def write(self, url: str, start: int, data: memoryview) -> None:
        """Store bytes, if there is room."""
        try:
            with self._lock:
                file, position = self._opened(), self._length
                self._length += len(data)
            has_room = shutil.disk_usage(tempfile.gettempdir()).free - len(data) >= self._least_free
            if not has_room or os.pwrite(file, data, position) < len(data):
                raise OSError(errno.ENOSPC, "that would take more than half of the free space")
        except OSError as error:
            self.is_full = True
            if self.is_required:
                raise CheckpointError(
                    f"Could not keep {url} in a temporary file until all is verified: {error.strerror}. "
                    "Nothing was loaded. Set TMPDIR to a directory with room for twice what the ranks on "
                    "this host load, or copy the checkpoint to a file system and load that."
                ) from None
        else:
            self._add(url, _Extent(start, start + len(data), position))

    def close(self) -> None:
        """Give the space back."""
        file, self._file = self._file, None
        self._extents.clear()
        if file is not None:
            file.close()

    def _opened(self) -> int:
        if self._file is None:
            self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
            self._least_free = int(shutil.disk_usage(tempfile.gettempdir()).free * _FREE_SHARE)
        return self._file.fileno()

    def _add(self, url: str, new: _Extent) -> None:
        with self._lock:
            extents = self._extents[url]
            after = bisect.bisect_right(extents, new.start, key=lambda each: each.start)
            if not after or extents[after - 1].stop < new.stop:
                first = bisect.bisect_left(extents, new.start, key=lambda each: each.start)
                extents[first : bisect.bisect_right(extents, new.stop, key=lambda each: each.stop)] = [new]

    def _find(self, url: str, start: int, stop: int) -> list[_Extent]:
        """Return the consecutive parts of a range, or none if it is not all there."""
        parts = []
        with self._lock:
            extents = self._extents[url]
            while start < stop:
                after = bisect.bisect_right(extents, start, key=lambda each: each.start)
                if not after or (found := extents[after - 1]).stop <= start:
                    return []
                parts.append(_Extent(start, min(found.stop, stop), found.position + start - found.start))
                start = found.stop
        return parts
