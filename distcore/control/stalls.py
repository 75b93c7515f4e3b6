"""Detecting that this process waits for other ranks, in a call of distcore's or of the framework's."""

import contextlib
import time
from collections.abc import Callable, Hashable, Iterator, Sequence

import attrs

from distcore import activity
from distcore.control import main_thread, pauses
from distcore.control.faults import Status

FRAMEWORK = "a call of the framework"


@attrs.frozen(kw_only=True)
class Wait:
    """A wait for other ranks, at the moment when the stall detector sampled it."""

    key: Hashable
    """The same in every sample of this wait."""
    place: str
    ranks: Sequence[int] = ()
    """The ranks that take part in the call. Empty means all."""
    seconds: float = 0.0
    certain: bool = True
    """Whether it is surely for other ranks. A native wait may be for an input pipeline instead."""
    on_main_thread: bool = False

    @classmethod
    def of(cls, span: activity.Span) -> "Wait":
        """Return the wait in one of distcore's collectives."""
        seconds = pauses.seconds_since(span.start)
        return cls(
            key=span, place=_place(span), ranks=span.ranks, seconds=seconds, on_main_thread=not span.lane
        )

    @classmethod
    def here(cls, name: str, seconds: float = 0.0) -> "Wait":
        """Return a wait at the main thread's source line."""
        return cls(key=object(), place=_at(name, _main_line()), seconds=seconds)


class StallDetector:
    """Finds the waits of one runtime. One thread calls `sample` at intervals."""

    def __init__(self) -> None:
        self.compiled: Callable[[], Hashable | None] = lambda: None
        """See `Backend.running_collective`."""
        self.spins = False
        """Whether a wait may keep a core busy, as a GPU's driver and NCCL do. It then looks like work."""
        self.starting = True
        """Whether the framework is still connecting, in which case any idle time is a wait."""
        self.wait: Wait | None = None
        """The longest wait in the last sample."""
        self._entered: list[tuple[Wait, float]] = []
        self._running: tuple[Hashable | None, float] = None, 0.0
        self._meter: main_thread.IdleMeter | None = None
        self._stillness = object()

    @contextlib.contextmanager
    def inside(self, wait: Wait) -> Iterator[None]:
        """Return a scope that counts as a wait."""
        self._entered.append(entry := (wait, time.monotonic() - wait.seconds))
        try:
            yield
        finally:
            self._entered.remove(entry)

    def sample(self, whole_process: bool) -> Wait | None:
        """Update `wait`. Without `whole_process`, leave out those that may be another runtime's."""
        now = pauses.read_clock()
        waits = self._entered_waits()
        idle = self._idle_seconds() if whole_process else 0.0
        for span in filter(None, activity.latest() if whole_process else ()):
            if span.end is None and span.waited is None:
                waits.append(Wait.of(span))
            elif span.end is None and idle:  # All have arrived, so only idle time counts as a wait.
                waits.append(attrs.evolve(Wait.of(span), seconds=idle))
        if (running := self.compiled()) != self._running[0]:
            self._running = running, now
        if running is not None and not waits:
            wait = Wait.here("a collective", pauses.seconds_since(self._running[1]))
            waits.append(attrs.evolve(wait, key=running))
        if idle and not waits and (self.starting or main_thread.is_in_native_wait()):
            wait = Wait.here("dc.init" if self.starting else FRAMEWORK, idle)
            waits.append(attrs.evolve(wait, key=self._stillness, certain=self.starting, on_main_thread=True))
        self.wait = max(waits, key=lambda wait: wait.seconds, default=None)
        return self.wait

    def spinning_wait(self) -> Wait | None:
        """Return the native call that the main thread is in, if that may be a wait which `sample` misses."""
        if not (self.spins and (seconds := main_thread.seconds_without_python())):
            return None
        return attrs.evolve(Wait.here(FRAMEWORK, seconds), certain=False, on_main_thread=True)

    def status(self, wait: Wait | None = None) -> Status:
        """Return where this process is: by default, in the last sample's wait, or else at a source line."""
        wait = wait or next(iter(self._entered_waits()), self.wait)
        finished = [span for span in activity.latest() if span is not None and span.end is not None]
        last = _place(max(finished, key=lambda span: span.start)) if finished else ""
        if wait is None:
            return Status(_main_line() or "no line of the program", last)
        return Status(wait.place, last, tuple(wait.ranks), wait.seconds)

    def _entered_waits(self) -> list[Wait]:
        return [
            attrs.evolve(wait, seconds=pauses.seconds_since(start)) for wait, start in self._entered.copy()
        ]

    def _idle_seconds(self) -> float:
        """Return for how long nothing has computed, since the main thread last ran Python."""
        if not main_thread.seconds_without_python() or not (
            self.starting or main_thread.waits_for_a_thread()
        ):
            self._meter = None
        elif self._meter is None:
            self._meter, self._stillness = main_thread.IdleMeter(), object()
        else:
            return self._meter.idle_seconds()
        return 0.0


def _main_line() -> str:
    frame = main_thread.frame()
    return "" if frame is None else activity.line_of(activity.calling_site(frame))


def _place(span: activity.Span) -> str:
    return _at(span.name, span.line)


def _at(name: str, line: str) -> str:
    return f"{name} at {line}" if line else name
