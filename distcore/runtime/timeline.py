"""Recording what this process does, for ``distcore run --trace`` and for the debug log."""

import contextlib
import functools
import logging
import os
import threading
import time
import zlib
from collections import Counter
from collections.abc import Iterator

from distcore import activity
from distcore.cluster import journal
from distcore.cluster.journal import Event
from distcore.errors import ArgumentError

logger = logging.getLogger("distcore")

_LANE_TRACKS = ("collectives", "background collectives", "asynchronous collectives")


def span(name: str) -> "contextlib._GeneratorContextManager[None]":
    """Show a block, or each call of a decorated function, on the timeline of ``distcore run --trace``.

    It does nothing in a job that is not traced. In compiled code it shows the tracing, and not the runs.
    """
    if not isinstance(name, str):
        raise ArgumentError(f"A span's name is {name!r:.40}. Give a string, as in dc.span('step').")
    return _span(name)


def follow() -> None:
    """Tell the launcher that this rank has joined, and record its collectives for a trace or log."""
    if region := journal.own():
        region.mark_joined()
    if _traced() or logger.isEnabledFor(logging.DEBUG):
        activity.listen(_recorder().note)


def _traced() -> journal.JournalRegion | None:
    region = journal.own()
    return region if region and region.capacity else None


@contextlib.contextmanager
def _span(name: str) -> Iterator[None]:
    if (region := _traced()) is None:
        yield
        return
    thread = threading.current_thread()
    track = "program" if thread is threading.main_thread() else f"{thread.native_id} {thread.name}"
    event = Event(region.next_number(), time.monotonic_ns(), 0, track=track, name=name)
    region.record(event)
    try:
        yield
    finally:
        region.record(event._replace(end=time.monotonic_ns()))


class _Recorder:
    """Numbers each group's collectives, so that the launcher can match them up between ranks."""

    def __init__(self) -> None:
        self._turns = Counter[str]()
        self._open: dict[int, Event] = {}

    def note(self, span: activity.Span) -> None:
        if region := _traced():
            event = self._open.pop(span.lane, None) or self._begin(span, region.next_number())
            if span.end is None:
                self._open[span.lane] = event
            else:
                event = event._replace(end=int(span.end * 1e9), nbytes=span.nbytes, algorithm=span.algorithm)
            region.record(event)
        if span.end is not None and logger.isEnabledFor(logging.DEBUG):
            logger.debug(
                "%s of %d bytes by %s took %.3f ms at %s",
                span.name,
                span.nbytes,
                span.algorithm or "no algorithm",
                (span.end - span.start) * 1e3,
                span.line or "no line of the program",
            )

    def _begin(self, span: activity.Span, number: int) -> Event:
        group, ranks = _describe(span.lane, tuple(span.ranks))
        self._turns[group] += 1
        return Event(
            number,
            int(span.start * 1e9),
            0,
            span.nbytes,
            self._turns[group],
            group,
            _LANE_TRACKS[span.lane],
            span.name,
            span.algorithm,
            ranks,
            os.path.basename(span.line),
        )


_recorder = functools.cache(_Recorder)
"""One for the process, whose counts go on through a second `init`."""


@functools.lru_cache(maxsize=1024)
def _describe(lane: int, ranks: tuple[int, ...]) -> tuple[str, str]:
    """Return a key for a group on a lane, and its members for people to read."""
    members = sorted(set(ranks))
    key = f"{lane}:{min(members, default='')}:{zlib.crc32(str(members).encode()):x}"
    shown = members if len(members) <= 4 else [*members[:2], "...", members[-1]]
    return key, ",".join(map(str, shown)) or "all"
