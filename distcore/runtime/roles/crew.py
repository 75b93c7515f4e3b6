"""The links between the servers and the workers of an asynchronous job, over which no tensor travels.

Every task holds one link to the first server. A thread on each end keeps it alive, so that whichever task
dies or freezes, all others learn its name.
"""

import contextlib
import logging
import os
import selectors
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any

from distcore.cluster.gate import Gate, Meeting
from distcore.cluster.star import Star
from distcore.errors import CommunicationError, CommunicationTimeoutError
from distcore.runtime.roles.foreman import Foreman

logger = logging.getLogger("distcore")

_LEAVE = "close, to leave"
_BEAT_SECONDS = 5.0
_POLL_SECONDS = 0.1
_VERDICT_SECONDS = 2.0
_PARTING_SECONDS = 5.0
_GRACE_SECONDS = 30.0


class Crew(Star):
    """The servers have the first numbers. `exchange` serves the start-up, and ends with `watch`."""

    noun = "task"

    def __init__(self, meeting: Meeting, number: int, servers: int, workers: int, timeout: float) -> None:
        self._servers = servers
        self._changed = threading.Condition()
        self._sending = threading.Lock()
        self._replies: deque[Any] = deque()
        self._dismissed = False
        self._failure: CommunicationError | None = None
        self._heeded = threading.Event()
        self._closing = False
        self._thread = threading.Thread(target=self._keep_watch, name="distcore-crew", daemon=True)
        self._foreman = Foreman(workers, timeout, lambda to, value: self._send(servers + to, "reply", value))
        super().__init__(meeting, number, servers + workers, timeout)

    def name(self, number: int) -> str:
        """Return what an error calls a task at the start of a sentence."""
        return f"Server {number}" if number < self._servers else f"Worker {number - self._servers}"

    def watch(self) -> None:
        """Start to look out for failures, and to answer workers."""
        self._thread.start()

    # For workers

    def meet(self, purpose: str, value: Any = None) -> list[Any]:
        """Wait for all workers, and return each one's value. The purpose is the runtime's method."""
        return list(self._ask("meet", purpose, value))

    def draw(self, start: int, stop: int) -> int | None:
        """Return a step that no other worker gets or, once all have been run, None."""
        step: int | None = self._ask("draw", start, stop)
        return step

    def rest(self) -> None:
        """Give up drawing steps."""
        self._send(0, "rest")

    def dismiss(self) -> None:
        """Let the servers go, once all workers have called this."""
        self._send(0, "meet", _LEAVE, None)
        self.wait_for_dismissal()

    # For all

    def wait_for_dismissal(self) -> None:
        """Return when no worker needs the servers any more."""
        self._wait(lambda: self._dismissed)

    def check(self) -> None:
        """Raise if a task has failed."""
        if self._failure is not None:
            self._heeded.set()
            raise type(self._failure)(*self._failure.args)

    @property
    def is_heeded(self) -> bool:
        """Whether the program has been told of a failure."""
        return self._heeded.is_set()

    def explain(self, error: BaseException) -> CommunicationError:
        """Return the cause of a framework's complaint about a lost connection."""
        with self._changed:
            self._changed.wait_for(lambda: self._failure, _VERDICT_SECONDS)
        self.abort(f"lost a server. The framework says: {_first_line(error)}")
        return type(self._failure)(*self._failure.args) if self._failure else CommunicationError(str(error))

    def abort(self, predicate: str) -> None:
        """End the job, with a sentence of which this task is the subject."""
        self._heeded.set()
        self._fail(CommunicationError(f"{self.name(self.number)} {predicate}"))

    def close(self) -> None:
        if self._thread.is_alive():
            # The first server may hold something that the others need for leaving the framework.
            self._thread.join(_PARTING_SECONDS if self._dismissed and not self.number else 0)
            self._closing = True
            self._heeded.set()
            self._thread.join(_PARTING_SECONDS)
        super().close()

    def _ask(self, *message: Any) -> Any:
        self.check()
        self._send(0, *message)
        self._wait(lambda: bool(self._replies))
        return self._replies.popleft()

    def _wait(self, is_done: Callable[[], bool]) -> None:
        with self._changed:
            self._changed.wait_for(lambda: is_done() or self._failure)
        if not is_done():
            self.check()

    def _send(self, number: int, *message: Any) -> None:
        # The thread names a task whose link is broken.
        with self._sending, contextlib.suppress(OSError, KeyError):
            self._links[number].send(message, self._timeout)

    def _fail(self, error: CommunicationError) -> None:
        with self._changed:
            if self._failure is None and not self._dismissed:
                # Told first, since this process may end as soon as its program wakes.
                for number in list(self._links):
                    self._send(number, "failed", str(error), isinstance(error, TimeoutError))
                self._failure = error
                self._changed.notify_all()

    # On the thread

    def _keep_watch(self) -> None:
        try:
            self._listen()
        except CommunicationError as error:
            self._fail(error)
        if self._failure and not self._heeded.wait(min(self._timeout, _GRACE_SECONDS)):
            # No call that TensorFlow makes to a server can be interrupted, and none times out.
            logger.critical("%s This process has not come back to distcore since, and ends.", self._failure)
            for stream in (sys.stdout, sys.stderr):
                with contextlib.suppress(OSError, ValueError):
                    stream.flush()
            os._exit(1)

    def _listen(self) -> None:
        heard = dict.fromkeys(self._links, beaten := time.monotonic())
        with selectors.DefaultSelector() as selector:
            for number, link in self._links.items():
                selector.register(link.socket, selectors.EVENT_READ, number)
            while heard and not self._closing and not self._failure:
                for key, _ in selector.select(_POLL_SECONDS):
                    heard[key.data] = time.monotonic()
                    if not self._read(key.data):
                        selector.unregister(key.fileobj)
                        del heard[key.data]
                now = time.monotonic()
                if now - beaten > min(self._timeout / 4, _BEAT_SECONDS):
                    beaten = now
                    for number in heard:
                        self._send(number, "beat")
                for number, latest in heard.items():
                    if now - latest > self._timeout:
                        raise CommunicationTimeoutError(self._silent(number))
                self._foreman.check()

    def _read(self, number: int) -> bool:
        """Act on a message if a whole one has arrived, and return whether the link is still open."""
        try:
            with self._sending:  # Reading and writing both set the socket's timeout.
                kind, *arguments = self._links[number].receive()
        except TimeoutError:
            return True
        except OSError:
            if self._dismissed:
                return False
            raise CommunicationError(self._gone(number)) from None
        self._act(number - self._servers, kind, arguments)
        return True

    def _act(self, worker: int, kind: str, arguments: list[Any]) -> None:
        if kind == "failed":
            text, late = arguments
            raise (CommunicationTimeoutError if late else CommunicationError)(text)
        if kind == "draw":
            self._foreman.draw(worker, *arguments)
        elif kind == "rest":
            self._foreman.rest(worker)
        elif kind == "meet" and self._foreman.meet(worker, *arguments) and arguments[0] == _LEAVE:
            for number in self._links:
                self._send(number, "dismissed")
            kind = "dismissed"
        with self._changed:
            if kind == "reply":
                self._replies.extend(arguments)
            self._dismissed |= kind == "dismissed"
            self._changed.notify_all()

    # The words of the errors

    def _absences(self, gate: Gate) -> str:
        first = next(number for number in range(1, self.size) if number not in self._links)
        return f"{self.name(first)} is missing. The servers are the first tasks. {super()._absences(gate)}"

    def _silent(self, number: int) -> str:
        return f"{self.name(number)} did not answer within {self._timeout:g} s."

    def _gone(self, number: int) -> str:
        return f"{self.name(number)} has left the job. See its output for the cause."


def _first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0][:500]
