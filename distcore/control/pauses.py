"""Measuring waits without the time for which this process was paused, as by Ctrl-Z or a scheduler.

Otherwise the ranks of a job that was paused as a whole would wake up, and blame each other for being late.
A container that is frozen gets no signal, so a pause is recognised as a gap between readings of the clock.
Whoever measures a wait must therefore read it at least every `READ_EVERY_SECONDS`.
"""

import collections
import time

READ_EVERY_SECONDS = 1.0

_GAP_SECONDS = 2.5
"""A longer gap is a pause. The shared-memory kernel has the same rule."""

_last_reading = time.monotonic()
_pauses: collections.deque[tuple[float, float]] = collections.deque(maxlen=64)
"""The start and end of each. Threads that wake together may all note one, since there is no lock."""


def read_clock() -> float:
    """Return `time.monotonic`, and note any pause since the last reading."""
    global _last_reading
    last, now = _last_reading, time.monotonic()
    if now - last > _GAP_SECONDS:
        _pauses.append((last, now))
    _last_reading = now
    return now


def seconds_since(start: float) -> float:
    """Return for how long this process has run since a value of `time.monotonic`."""
    now = read_clock()
    paused = (min(end, now) - max(begin, start) for begin, end in dict(_pauses.copy()).items())
    return now - start - sum(seconds for seconds in paused if seconds > 0)
