"""What a rank does on its way out of a job, before its connections close."""

import contextlib
import sys
import threading
from types import TracebackType

from distcore.backend import Backend
from distcore.errors import CommunicationError
from distcore.watch import Watchdog


class Ending:
    """Finds the error that a runtime is not handed when it closes in a `finally` block, or at exit."""

    def __init__(self) -> None:
        self._earlier = sys.exception(), getattr(sys, "last_value", None)

    def error(self) -> BaseException | None:
        """Return the error, unless it was there when this was made."""
        # A prompt or a test runner sets `last_value` too, and goes on.
        is_fatal = not threading.main_thread().is_alive() and not hasattr(sys, "ps1")
        found = sys.exception(), getattr(sys, "last_value", None) if is_fatal else None
        return next((each for each in found if each is not None and each not in self._earlier), None)


class Leaving(contextlib.AbstractContextManager["Leaving"]):
    """Tells the others how this rank has ended, and diagnoses an error straight from a framework."""

    def __init__(self, watchdog: Watchdog, backend: Backend | None = None) -> None:
        self._watchdog = watchdog
        self._backend = backend
        self._ending = Ending()

    def __exit__(self, kind: object, raised: BaseException | None, trace: TracebackType | None) -> None:
        error = raised or self._ending.error()
        if isinstance(error, GeneratorExit) or (isinstance(error, SystemExit) and not error.code):
            error = None
        backend, diagnosis = self._backend, None
        if error is None and backend is not None:
            backend.finish()
        elif isinstance(error, CommunicationError) and self._watchdog.lookout.starting:
            diagnosis = self._diagnose(error)
        elif error is not None and backend is not None and (failure := backend.failure_behind(error)):
            diagnosis = self._diagnose(failure)
        if diagnosis is not None:
            diagnosis.__cause__ = error
        self._watchdog.leave(diagnosis or error)
        if diagnosis is not None and raised is not None:
            raise diagnosis
        if diagnosis is not None:
            self._watchdog.log_fault()

    def _diagnose(self, failure: CommunicationError) -> CommunicationError | None:
        diagnosis = self._watchdog.explain(failure)
        return None if diagnosis is failure else diagnosis
