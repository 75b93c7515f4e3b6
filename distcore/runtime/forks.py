"""Keeping a forked child, such as a data worker, out of its parent's job."""

import contextlib
import ctypes
import os
from typing import Any

from distcore.control.checks import RankChecks
from distcore.errors import CommunicationError

_joined: list[RankChecks] = []


class Resources(contextlib.ExitStack):
    """What a runtime holds. Only the process that acquired it closes it."""

    def __init__(self) -> None:
        super().__init__()
        self._process = os.getpid()

    def __exit__(self, *exception: Any) -> bool:
        if os.getpid() == self._process:
            return bool(super().__exit__(*exception))
        # Even freeing an engine waits for its threads, which a child lacks. So Python must never free it.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))
        return False

    def guard(self, checks: RankChecks) -> None:
        """Have a child refuse the job's collectives, which it would run in its parent's place."""
        _joined.append(checks)
        self.callback(_joined.remove, checks)


def _refuse_collectives() -> None:
    error = CommunicationError("this process is a forked child. Leave the collectives to its parent.")
    for checks in _joined:
        checks.lanes.fail(error)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_refuse_collectives)
