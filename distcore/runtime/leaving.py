"""What a rank does on its way out of a job, before its connections close."""

import contextlib
import sys
from types import TracebackType

from distcore.backend import Backend
from distcore.errors import CommunicationError
from distcore.watch import Watchdog


class Leaving(contextlib.AbstractContextManager["Leaving"]):
    """Tells the others how this rank has ended, and diagnoses an error straight from a framework."""

    def __init__(self, watchdog: Watchdog, backend: Backend | None = None) -> None:
        self._watchdog = watchdog
        self._backend = backend
        self._earlier = _errors_in_flight()

    def __exit__(self, kind: object, raised: BaseException | None, trace: TracebackType | None) -> None:
        # A runtime that is closed in a `finally` block, or as the program exits, is not handed the error.
        error = raised or next((each for each in _errors_in_flight() if each not in self._earlier), None)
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


def _errors_in_flight() -> list[BaseException]:
    return [each for each in (sys.exception(), getattr(sys, "last_value", None)) if each is not None]
