"""Noticing a signal that announces the end of the job, and choosing the step at which all ranks act on it."""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

from distcore.checkpoint.store import CheckpointGroup
from distcore.errors import ArgumentError
from distcore.runtime.data_workers import PREEMPTION_SIGNALS

_CHECK_SECONDS = 0.1
_MAX_STEPS_BETWEEN_CHECKS = 64


class Termination:
    """Holds some signals back until the program has saved."""

    def __init__(self, signals: int | Iterable[int]) -> None:
        self.signals = list(signals) if isinstance(signals, Iterable) else [signals]
        if not all(isinstance(each, int) and each in PREEMPTION_SIGNALS for each in self.signals):
            allowed = ", ".join(f"signal.{each.name}" for each in PREEMPTION_SIGNALS)
            raise ArgumentError(f"signals is {signals!r:.100}. Choose among {allowed}.")
        self.received = 0
        """The number of the first signal that came, or 0."""
        self._previous: dict[int, Any] = {}
        self._process = os.getpid()

    def listen(self) -> None:
        """Take the signals over. Python allows that only on the main thread; an ignored signal stays so."""
        for number in self.signals if threading.current_thread() is threading.main_thread() else ():
            if signal.getsignal(number) not in (signal.SIG_IGN, self._note):
                self._previous[number] = signal.signal(number, self._note) or signal.SIG_DFL

    def release(self) -> None:
        """Give the signals back, unless the program has since installed another handler."""
        for number in self.signals if threading.current_thread() is threading.main_thread() else ():
            if signal.getsignal(number) == self._note:
                signal.signal(number, self._previous[number])

    def exit(self, number: int) -> NoReturn:
        """Act on a signal that some rank got: run the program's own handler, and leave with its code."""
        self.release()
        received, self.received = self.received, 0
        if callable(handler := self._previous.get(received)):
            handler(received, None)
        raise SystemExit(128 + number)

    def _note(self, number: int, frame: object) -> None:
        if os.getpid() == self._process:
            self.received = self.received or number
        else:  # A forked child has nothing to save.
            signal.signal(number, self._previous[number])
            signal.raise_signal(number)


class Poll:
    """Lets any rank raise a flag that all see at the same step, without an exchange at every short step.

    As many steps pass between two questions as take rank 0 about a tenth of a second. A question is one
    exchange, unless the flags differ or rank 0 wants another number of steps.
    """

    def __init__(self, group: CheckpointGroup, agree: Callable[[int], bool]) -> None:
        """`agree` returns whether all ranks are known to have given one number."""
        self._group, self._agree = group, agree
        self._interval = self._left = 1
        self._last = time.monotonic()

    def step(self, *flags: int) -> list[int] | None:
        """Count a step. If it is one for asking, return the largest value of each flag on any rank."""
        self._left -= 1
        if self._left:
            return None
        if self._group.world_size == 1:
            self._left = 1
            return list(flags)
        seconds, interval, largest = max(time.monotonic() - self._last, 1e-9), self._interval, list(flags)
        if self._group.rank == 0 and not _CHECK_SECONDS / 2 < seconds < 2 * _CHECK_SECONDS:
            fitting = int(interval * _CHECK_SECONDS / seconds)
            interval = max(min(fitting, 2 * interval, _MAX_STEPS_BETWEEN_CHECKS), 1)
        if not self._agree(int.from_bytes(bytes([interval, *flags]))):
            own = [interval if self._group.rank == 0 else 1, *flags]
            interval, *largest = self._group.reduce(own, lambda each: list(map(max, *each.values())))
        self._interval = self._left = interval
        self._last = time.monotonic()
        return largest
