"""The first server's record of the asynchronous workers' barriers and step numbers. It does no I/O."""

import time
from collections.abc import Callable, Iterable
from typing import Any

from distcore.control.pauses import seconds_since
from distcore.control.store import to_runs
from distcore.errors import CommunicationError

FINISH = "close"
"""The barrier at which a worker waits, without a timeout, for the others to finish training."""
STEPS = "steps"
"""The barrier that starts a loop."""


class StepCoordinator:
    """Runs the workers' barriers and hands out step numbers. Workers count from 0."""

    def __init__(self, workers: int, timeout: float, reply: Callable[[Iterable[int], Any], object]) -> None:
        """`reply` sends one value to some workers."""
        self._workers = workers
        self._timeout = timeout
        self._reply = reply
        self._arrived: dict[int, Any] = {}
        self._method = ""
        self._first_arrival = 0.0
        self._next_step = 0
        self._busy: dict[int, int] = {}
        """The step that each worker has been given and has not finished."""
        self._idle: dict[int, float] = {}
        """Since when each worker that found no step left has waited for the busy ones."""

    def gather(self, worker: int, method: str, value: Any) -> bool:
        """Note a worker at a barrier. If it is the last, send all workers all values and return True."""
        self.finish_step(worker)
        if not self._arrived:
            self._method, self._first_arrival = method, time.monotonic()
        elif method != self._method:
            raise CommunicationError(
                f"Worker {next(iter(self._arrived))} is in rt.{self._method} and worker {worker} is in "
                f"rt.{method}. Have every worker make these calls, in the same order."
            )
        self._arrived[worker] = value
        if len(self._arrived) < self._workers:
            return False
        if method == STEPS:
            self._next_step = 0
        self._reply(range(self._workers), to_runs(map(self._arrived.pop, range(self._workers))))
        return True

    def next_step(self, worker: int, start: int, stop: int) -> None:
        """Send a worker the next step of the latest loop or, once all have been run, None."""
        step = start + self._next_step
        if step < stop:
            self._next_step += 1
            self._busy[worker] = step
            self._reply([worker], step)
        else:
            self._idle[worker] = time.monotonic()
            self.finish_step(worker)

    def finish_step(self, worker: int) -> None:
        """Note that a worker is running no step."""
        self._busy.pop(worker, None)
        if self._idle and not self._busy:
            self._reply(self._idle, None)
            self._idle = {}

    def describe_straggler(self) -> str | None:
        """Return an error's message if workers have waited too long for another."""
        if self._arrived and self._method != FINISH and seconds_since(self._first_arrival) > self._timeout:
            worker = next(each for each in range(self._workers) if each not in self._arrived)
            duty = f"call rt.{self._method}"
        elif self._idle and seconds_since(min(self._idle.values())) > self._timeout:
            worker, step = next(iter(self._busy.items()))
            duty = f"finish step {step}"
        else:
            return None
        return (
            f"Worker {worker} did not {duty} within {self._timeout:g} s of the others. "
            "Make sure that it gets there, or pass a longer timeout to dc.init."
        )
