"""A file in which each process records, for its launcher, that it has joined the job and its trace events.

The processes inherit one anonymous file, and each writes to its own region of it. So the records survive
SIGKILL, and vanish with the launcher. A region starts with a slot that marks the joining, and the rest is a
ring buffer of events.
"""

import contextlib
import functools
import itertools
import os
import struct
import tempfile
from collections.abc import Sequence
from typing import NamedTuple

from distcore.cluster import environment as env

MAX_EVENTS = 100_000
"""How many of a process's latest events are kept."""

_SLOT_BYTES = 256
_SLOTS_AT_ONCE = 1024
_EVENT = struct.Struct("=5q24s24s48s40s28s52s")
_NUMBERS = 5


class Event(NamedTuple):
    """A collective or a span in a trace. Times are nanoseconds of the host's monotonic clock."""

    number: int
    """Counts a process's events, from 1."""
    start: int
    end: int
    """0 until it has ended."""
    nbytes: int = 0
    turn: int = 0
    """A collective's sequence number in its process group, from 1. It is 0 for a span."""
    group: str = ""
    """The id of a collective's process group, which is the same on all its ranks."""
    track: str = ""
    """The row of the timeline. Events in one row nest."""
    name: str = ""
    algorithm: str = ""
    ranks: str = ""
    line: str = ""


class JournalRegion:
    """One process's part of a journal. A failed write is ignored, so that tracing never fails a job."""

    def __init__(self, descriptor: int, offset: int, capacity: int) -> None:
        self.capacity = capacity
        """How many events it keeps: none unless the job is traced."""
        self._numbers = itertools.count(1)
        self._latest = 0
        self._descriptor = descriptor
        self._offset = offset

    def next_number(self) -> int:
        """Return the number for a new event. Any thread may ask."""
        self._latest = number = next(self._numbers)
        return number

    def record(self, event: Event) -> None:
        """Write an event, or write it again now that it has ended. Long texts are cut."""
        if self._latest - event.number >= self.capacity:  # A newer event has taken its slot.
            event = event._replace(number=self.next_number())
        texts = [str(text).encode(errors="replace") for text in event[_NUMBERS:]]
        self._write(1 + (event.number - 1) % self.capacity, _EVENT.pack(*event[:_NUMBERS], *texts))

    def events(self) -> list[Event]:
        """Return the events that are kept, in the order of their starts."""
        found: list[Event] = []
        for first in range(0, self.capacity, _SLOTS_AT_ONCE):
            data = self._read(1 + first, min(_SLOTS_AT_ONCE, self.capacity - first))
            rows = [row for row in _EVENT.iter_unpack(data[: len(data) - len(data) % _SLOT_BYTES]) if row[0]]
            if not rows:
                break
            found += [Event._make([*row[:_NUMBERS], *map(_text, row[_NUMBERS:])]) for row in rows]
        return sorted(found, key=lambda event: (event.start, event.number))

    def mark_joined(self) -> None:
        """Note that the process has joined its job, and so hears of other ranks' failures."""
        self._write(0, b"\1")

    def has_joined(self) -> bool:
        return any(self._read(0, 1))

    def to_environ(self) -> dict[str, str]:
        """Return the variable by which a process that inherits the file finds this region."""
        status = os.fstat(self._descriptor)
        numbers = (self._descriptor, status.st_dev, status.st_ino, self._offset, self.capacity)
        return {env.JOURNAL: ":".join(map(str, numbers))}

    def _read(self, slot: int, count: int) -> bytes:
        with contextlib.suppress(OSError):
            return os.pread(self._descriptor, count * _SLOT_BYTES, self._offset + slot * _SLOT_BYTES)
        return b""

    def _write(self, slot: int, data: bytes) -> None:
        with contextlib.suppress(OSError):
            os.pwrite(self._descriptor, data, self._offset + slot * _SLOT_BYTES)


class Journal:
    """The whole file, which the launcher makes. It is sparse, so it takes up only what is written."""

    def __init__(self, processes: int, capacity: int) -> None:
        if hasattr(os, "memfd_create"):
            self.descriptor = os.memfd_create("distcore-journal")
        else:
            with tempfile.TemporaryFile() as file:
                self.descriptor = os.dup(file.fileno())
        size = (1 + capacity) * _SLOT_BYTES
        self.regions: Sequence[JournalRegion] = [
            JournalRegion(self.descriptor, index * size, capacity) for index in range(processes)
        ]

    def close(self) -> None:
        os.close(self.descriptor)


def own() -> JournalRegion | None:
    """Return this process's region, if `distcore run` started it."""
    region, process = _inherited()
    return region if process == os.getpid() else None


@functools.cache
def _inherited() -> tuple[JournalRegion | None, int]:
    # A rank's children inherit the variable but not the file, so the descriptor may be another file's.
    with contextlib.suppress(ValueError, OverflowError, OSError):
        descriptor, device, inode, offset, capacity = map(int, os.environ.get(env.JOURNAL, "").split(":"))
        status = os.fstat(descriptor)
        if (status.st_dev, status.st_ino) == (device, inode):
            return JournalRegion(descriptor, offset, capacity), os.getpid()
    return None, 0


def _text(field: bytes) -> str:
    return field.rstrip(b"\0").decode(errors="ignore")
