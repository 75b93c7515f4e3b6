"""The control channel of an asynchronous job's servers and workers. No tensor travels over it.

Every task has one connection to the first server, and both ends send heartbeats. Whichever task dies or
freezes, all others learn its name.
"""

import contextlib
import logging
import math
import os
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from distcore.control.listener import Endpoint, Listener
from distcore.control.store import Store, from_runs
from distcore.errors import CommunicationError, CommunicationTimeoutError
from distcore.ps.coordinator import StepCoordinator

logger = logging.getLogger("distcore")

_LEAVE = "close, to leave"
_HEARTBEAT_SECONDS = 5.0
_POLL_SECONDS = 0.1
_EXPLANATION_SECONDS = 2.0
_CLOSING_SECONDS = 5.0
_GRACE_SECONDS = 30.0


class ControlChannel(Store):
    """The servers have the first numbers. `exchange` works during the start-up, until `watch` is called."""

    noun = "task"

    def __init__(self, endpoint: Endpoint, number: int, servers: int, workers: int, timeout: float) -> None:
        self.is_failure_known = False
        """Whether the program has been told of a failure."""
        self._servers = servers
        self._changed = threading.Condition()
        self._watching = self._dismissed = False
        self._failure: CommunicationError | None = None
        self._exit_at = math.inf
        self._coordinator = StepCoordinator(
            workers,
            timeout,
            lambda to, value: self._monitor.send([servers + w for w in to], ["value", value]),
        )
        super().__init__(endpoint, number, servers + workers, timeout)

    def name(self, number: int) -> str:
        return f"Server {number}" if number < self._servers else f"Worker {number - self._servers}"

    def watch(self) -> None:
        """Start the thread that detects failures and, on the first server, answers the workers."""
        self._watching = True
        self._monitor.require_heartbeats(self._timeout)
        self._monitor.start(self._tick, _POLL_SECONDS)

    # For workers

    def gather(self, method: str, value: Any = None) -> list[Any]:
        """Wait for all workers to be in one method of the runtime, and return each one's value."""
        return from_runs(self._ask("gather", method, value))

    def next_step(self, start: int, stop: int) -> int | None:
        """Return a step that no other worker gets or, once all have been run, None."""
        step: int | None = self._ask("next step", start, stop)
        return step

    def leave_loop(self) -> None:
        """Say that this worker asks for no more steps."""
        self._send([0], "leave loop")

    def dismiss(self) -> None:
        """Let the servers go, once all workers have called this."""
        self._send([0], "gather", _LEAVE, None)
        self.wait_for_dismissal()

    # For all

    def wait_for_dismissal(self) -> None:
        """Return when no worker needs the servers any more."""
        self._wait(lambda: self._dismissed)

    def check(self) -> None:
        """Raise if a task has failed."""
        if self._failure is not None:
            self.is_failure_known = True
            raise type(self._failure)(*self._failure.args)

    def explain(self, error: BaseException) -> CommunicationError:
        """Return the cause of a framework's error about a lost connection."""
        with self._changed:
            self._changed.wait_for(lambda: self._failure, _EXPLANATION_SECONDS)
        first_line = str(error).strip().partition("\n")[0][:500]
        self.abort(f"lost a server. The framework says: {first_line}")
        return type(self._failure)(*self._failure.args) if self._failure else CommunicationError(str(error))

    def abort(self, predicate: str) -> None:
        """End the job, with a message that is this task's name followed by `predicate`."""
        self.is_failure_known = True
        self._fail(f"{self.name(self.number)} {predicate}")

    def close(self) -> None:
        self.is_failure_known = True
        if self._dismissed and self.number == 0:
            # The first server may hold something that the others need for leaving the framework.
            with self._changed:
                self._changed.wait_for(lambda: not self._connections, _CLOSING_SECONDS)
        super().close()

    def _ask(self, *message: Any) -> Any:
        self.check()
        self._send([0], *message)
        self._wait(lambda: self._values[0])
        return self._values[0].popleft()

    def _wait(self, is_done: Callable[[], object]) -> None:
        with self._changed:
            self._changed.wait_for(lambda: is_done() or self._failure)
        if not is_done():
            self.check()

    def _fail(self, text: str, late: bool = False) -> None:
        with self._changed:
            if self._failure is None and not self._dismissed:
                # Tell the others first, since this process may end as soon as its program wakes.
                self._monitor.send(self._connections, ["error", text, late])
                self._failure = CommunicationTimeoutError(text) if late else CommunicationError(text)
                self._exit_at = time.monotonic() + min(self._timeout, _GRACE_SECONDS)
                self._changed.notify_all()

    def _describe_missing(self, listener: Listener) -> str:
        first = next(number for number in range(1, self.size) if number not in self._connections)
        rest = super()._describe_missing(listener)
        return f"{self.name(first)} is missing. The servers are the first tasks. {rest}"

    # On the monitor's thread

    def _tick(self) -> None:
        self._monitor.send_heartbeat(min(self._timeout / 4, _HEARTBEAT_SECONDS))
        if text := self._coordinator.describe_straggler():
            self._fail(text, late=True)
        if time.monotonic() > self._exit_at and not self.is_failure_known:
            # No call that TensorFlow makes to a server can be interrupted, and none times out.
            logger.critical("%s This process has not come back to distcore since, and ends.", self._failure)
            for stream in (sys.stdout, sys.stderr):
                with contextlib.suppress(OSError, ValueError):
                    stream.flush()
            os._exit(1)

    def _on_lost(self, number: int, error: OSError) -> None:
        late = isinstance(error, TimeoutError)
        with self._changed:
            if self._watching:
                self._fail(self._describe_lost(number, late), late)
            self._changed.notify_all()

    def _on_message(self, sender: int, message: list[Any]) -> None:
        if not self._watching:
            return super()._on_message(sender, message)
        with self._changed:
            try:
                if self._failure is None:
                    self._handle(sender - self._servers, *message)
            except CommunicationError as error:
                self._fail(str(error))
            self._changed.notify_all()

    def _handle(self, worker: int, kind: str, *arguments: Any) -> None:
        if kind == "error":
            self._fail(*arguments)
        elif kind == "value":
            self._values[0].extend(arguments)
        elif kind == "dismissed":
            self._dismissed = True
        elif kind == "next step":
            self._coordinator.next_step(worker, *arguments)
        elif kind == "leave loop":
            self._coordinator.finish_step(worker)
        elif self._coordinator.gather(worker, *arguments) and arguments[0] == _LEAVE:
            self._monitor.send(self._connections, ["dismissed"])
            self._dismissed = True
