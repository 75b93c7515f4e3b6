"""Reporting how a rank's program ended, before its connections close."""

import contextlib
import ctypes
import logging
import sys
import threading
from types import TracebackType

from distcore.backend import Backend
from distcore.control.watchdog import Watchdog
from distcore.errors import CommunicationError


def fail_at_exit(error: Exception) -> None:
    """Log an error of an exit handler, and have the process exit with status 1."""
    logging.getLogger("distcore").error("%s", error)
    # Python ignores errors in exit handlers. One of C's can set the status, after Python has cleaned up.
    libc = ctypes.CDLL(None)
    libc["__cxa_atexit"](libc["_exit"], ctypes.c_void_p(1), None)


class Ending:
    """Decides whether a runtime is closing because its program has failed."""

    def __init__(self) -> None:
        self._earlier = sys.exception(), getattr(sys, "last_value", None)
        """Errors that the program had already survived, as when it starts again after a failure."""

    def error(self, raised: BaseException | None = None) -> BaseException | None:
        """Return the failure. It is looked up if none is given, as in a `finally` block or at exit."""
        # A prompt or a test runner sets `last_value` too, and goes on.
        is_fatal = not threading.main_thread().is_alive() and not hasattr(sys, "ps1")
        found = sys.exception(), getattr(sys, "last_value", None) if is_fatal else None
        error = raised or next((e for e in found if e is not None and e not in self._earlier), None)
        is_success = isinstance(error, GeneratorExit) or (isinstance(error, SystemExit) and not error.code)
        return None if is_success else error


class Leaving(contextlib.AbstractContextManager["Leaving"]):
    """Tells the others how this rank has ended, and explains a communication error from the framework."""

    def __init__(self, watchdog: Watchdog, backend: Backend | None = None) -> None:
        self._watchdog = watchdog
        self._backend = backend
        self._ending = Ending()

    def __exit__(self, kind: object, raised: BaseException | None, trace: TracebackType | None) -> None:
        error = self._ending.error(raised)
        backend, diagnosis = self._backend, None
        if error is None and backend is not None:
            backend.finish()
        elif isinstance(error, CommunicationError) and self._watchdog.stalls.starting:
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
