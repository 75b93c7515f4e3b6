"""Saves that are still being written, and making sure that someone hears of their failure."""

import atexit
import math
import os
import time
import weakref
from concurrent import futures

from distcore.backend.leaving import fail_at_exit
from distcore.checkpoint.store import CheckpointGroup
from distcore.errors import CheckpointError
from distcore.runtime import Runtime
from distcore.runtime.guards import Allow
from distcore.runtime.parts import parts_of

_CHECK_SECONDS = 0.2

_unreported: dict["PendingSave", Runtime] = {}
_watched: "weakref.WeakSet[Runtime]" = weakref.WeakSet()
if hasattr(os, "register_at_fork"):  # A child lacks the threads that write, and would wait for ever.
    os.register_at_fork(after_in_child=_unreported.clear)


class PendingSave:
    """A save that goes on in the background. Its methods do not communicate, so any rank may call them."""

    def __init__(self, rt: Runtime, future: "futures.Future[None]") -> None:
        self._future = future
        self._group = CheckpointGroup.of(rt.backend.job)
        _unreported[self] = rt
        if rt not in _watched:
            _watched.add(rt)
            parts_of(rt, "save_async", Allow.ALWAYS).resources.callback(settle, rt)
        # Registered last, it runs before the runtime closes itself.
        atexit.unregister(_settle_at_exit)
        atexit.register(_settle_at_exit)

    def done(self) -> bool:
        """Whether the save has ended, well or badly."""
        return self._future.done()

    def wait(self, timeout: float | None = None) -> None:
        """Return once the checkpoint is committed, or raise what stopped it."""
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        check = self._group.patient_check()  # This rank may have much left to write when another dies.
        while not futures.wait([self._future], min(deadline - time.monotonic(), _CHECK_SECONDS)).done:
            if time.monotonic() >= deadline:
                raise TimeoutError(f"The save has not ended within {timeout:g} s. It goes on.")
            check()
        _unreported.pop(self, None)
        self._future.result()


def settle(rt: Runtime | None = None) -> None:
    """Wait for the saves of a runtime, or of all, and raise a failure that nobody has seen."""
    for save in [save for save, owner in _unreported.copy().items() if rt in (None, owner)]:
        try:
            save.wait()
        except Exception as error:
            raise CheckpointError(f"An earlier asynchronous save failed: {error}") from error


def _settle_at_exit() -> None:
    try:
        settle()
    except CheckpointError as error:
        fail_at_exit(error)
