"""The little that asynchronous workers settle together, kept by the first server. It does no I/O."""

import time
from collections.abc import Callable, Mapping
from typing import Any

from distcore.errors import CommunicationError, CommunicationTimeoutError

FINISH = "close"
"""The meeting at which a worker waits, however long, for the others to finish training."""
STEPS = "steps"
"""The meeting that starts a loop."""


class Foreman:
    """Holds the workers' meetings and deals out step numbers. Workers count from 0."""

    def __init__(self, workers: int, timeout: float, reply: Callable[[int, Any], None]) -> None:
        self._workers = workers
        self._timeout = timeout
        self._reply = reply
        self._met: dict[int, Any] = {}
        self._purpose = ""
        self._meeting_since = 0.0
        self._next_step = 0
        self._busy: dict[int, int] = {}
        """The step that each worker has drawn and not finished."""
        self._idle: dict[int, float] = {}
        """Since when each worker that found no step left has waited for the busy ones."""

    def meet(self, worker: int, purpose: str, value: Any) -> bool:
        """Give all workers each one's value once the last has come, and return whether that is now."""
        self.rest(worker)
        if not self._met:
            self._purpose, self._meeting_since = purpose, time.monotonic()
        elif purpose != self._purpose:
            raise CommunicationError(
                f"Worker {next(iter(self._met))} is in rt.{self._purpose} and worker {worker} is in "
                f"rt.{purpose}. Have every worker make these calls, in the same order."
            )
        self._met[worker] = value
        if len(self._met) < self._workers:
            return False
        values = [self._met.pop(each) for each in range(self._workers)]
        if purpose == STEPS:
            self._next_step = 0
        for each in range(self._workers):
            self._reply(each, values)
        return True

    def draw(self, worker: int, start: int, stop: int) -> None:
        """Give a worker the next step of the latest loop or, once all have been run, None."""
        step = start + self._next_step
        if step < stop:
            self._next_step += 1
            self._busy[worker] = step
            self._reply(worker, step)
        else:
            self._idle[worker] = time.monotonic()
            self.rest(worker)

    def rest(self, worker: int) -> None:
        """Note that a worker has no step in hand."""
        self._busy.pop(worker, None)
        while self._idle and not self._busy:
            self._reply(self._idle.popitem()[0], None)

    def check(self) -> None:
        """Raise if workers have waited too long for another."""
        limit = time.monotonic() - self._timeout
        if self._met and self._purpose != FINISH and self._meeting_since < limit:
            missing = {each: None for each in range(self._workers) if each not in self._met}
            raise self._late(missing, f"call rt.{self._purpose}")
        if self._idle and min(self._idle.values()) < limit:
            raise self._late(self._busy, f"finish step {next(iter(self._busy.values()))}")

    def _late(self, workers: Mapping[int, Any], duty: str) -> CommunicationTimeoutError:
        return CommunicationTimeoutError(
            f"Worker {next(iter(workers))} did not {duty} within {self._timeout:g} s of the others. "
            "Make sure that it gets there, or pass a longer timeout to dc.init."
        )
