"""Noticing SIGTERM, and choosing the step at which all ranks act on it."""

import os
import signal
import threading
import time
from collections.abc import Callable
from typing import Any, NoReturn

from distcore.checkpoint.store import Team

_CHECK_SECONDS = 0.1
_MAX_STEPS_BETWEEN_CHECKS = 64


class Termination:
    """Holds SIGTERM back until the program has saved."""

    def __init__(self) -> None:
        self.requested = False
        self._previous: Callable[..., Any] | int | None = None
        self._process = os.getpid()

    def listen(self) -> None:
        """Take the signal over. Python allows that only on the main thread; an ignored signal stays so."""
        on_main_thread = threading.current_thread() is threading.main_thread()
        if on_main_thread and signal.getsignal(signal.SIGTERM) != signal.SIG_IGN:
            self._previous = signal.signal(signal.SIGTERM, self._note) or signal.SIG_DFL

    def release(self) -> None:
        """Give the signal back, unless the program has since installed another handler."""
        on_main_thread = threading.current_thread() is threading.main_thread()
        if on_main_thread and signal.getsignal(signal.SIGTERM) == self._note:
            signal.signal(signal.SIGTERM, self._previous)

    def exit(self) -> NoReturn:
        """Act on the signal: run the handler that the program had, and leave with the signal's code."""
        self.release()
        received, self.requested = self.requested, False
        if received and callable(self._previous):
            self._previous(signal.SIGTERM, None)
        raise SystemExit(128 + signal.SIGTERM)

    def _note(self, number: int, frame: object) -> None:
        if os.getpid() == self._process:
            self.requested = True
        else:  # A forked child, such as a data worker, has nothing to save.
            signal.signal(number, self._previous)
            signal.raise_signal(number)


class Poll:
    """Lets any rank raise a flag that all see at the same step, without an exchange at every short step.

    At each exchange, rank 0 says how many steps pass before the next: as many as take a tenth of a second.
    """

    def __init__(self, team: Team) -> None:
        self._team = team
        self._interval = self._left = 1
        self._last = time.monotonic()

    def step(self, *flags: bool) -> list[bool] | None:
        """Count a step. If it is one for asking, return which flags some rank has raised."""
        self._left -= 1
        if self._left:
            return None
        if self._team.world_size == 1:
            self._left = 1
            return list(flags)
        seconds_per_step = max(time.monotonic() - self._last, 1e-9) / self._interval
        proposal = min(int(_CHECK_SECONDS / seconds_per_step), 2 * self._interval, _MAX_STEPS_BETWEEN_CHECKS)
        replies = self._team.exchange([proposal, *flags])
        self._interval = self._left = max(replies[0][0], 1)
        self._last = time.monotonic()
        return [any(raised) for raised in zip(*replies, strict=True)][1:]
