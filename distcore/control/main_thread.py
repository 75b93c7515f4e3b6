"""Inspecting the main thread from the watchdog's, to tell a blocked process from a busy one."""

import contextlib
import ctypes
import dis
import os
import platform
import sys
import threading
import time
from types import FrameType

from distcore.control import pauses

_BUSY_SHARE = 0.02
"""The share of a core above which a thread is computing. The frameworks' polling threads use less."""
_FUTEX = {"x86_64": "202", "aarch64": "98", "ppc64le": "221"}.get(platform.machine())

_probe: set[float] = set()


def frame() -> FrameType | None:
    """Return the innermost frame of the main thread."""
    return sys._current_frames().get(threading.main_thread().ident or 0)


def seconds_without_python() -> float:
    """Return for how many seconds the main thread has run no Python, counting from an earlier call.

    Its source line would not tell, since a healthy loop can be on the same one in every sample. Instead, this
    schedules a pending call that empties a set. The interpreter makes it when the main thread runs bytecode.
    """
    now = time.monotonic()
    for since in _probe.copy():
        return now - since
    _probe.add(now)
    if ctypes.pythonapi.Py_AddPendingCall(ctypes.pythonapi.PySet_Clear, ctypes.py_object(_probe)):
        _probe.clear()
    return 0.0


def waits_for_a_thread() -> bool:
    """Whether the main thread waits for another thread, and not for input, a disk or a timer. Needs Linux."""
    path = f"/proc/self/task/{os.getpid()}/syscall"
    with contextlib.suppress(OSError), open(path, encoding="ascii") as file:
        return file.read().partition(" ")[0] == _FUTEX
    return False


def is_in_native_wait() -> bool:
    """Whether it is blocked in a native library, as in a framework's collective, and not on a Python lock."""
    top = frame()
    if top is None or str(top.f_globals.get("__name__")).partition(".")[0] in sys.stdlib_module_names:
        return False
    return waits_for_a_thread() and not _calls_a_lock(top)


def _calls_a_lock(frame: FrameType) -> bool:
    """Whether a frame is in a lock or a `SimpleQueue`. They are written in C, so have no frame to show it."""
    *before, running = (each for each in dis.get_instructions(frame.f_code) if each.offset <= frame.f_lasti)
    # A call begins where the expression for its method does.
    start = running.positions and running.positions[::2]
    loads = (each for each in reversed(before) if each.opname in ("LOAD_ATTR", "LOAD_METHOD"))
    method = next((each.argval for each in loads if each.positions and each.positions[::2] == start), None)
    return running.opname == "BEFORE_WITH" or method in ("acquire", "get")


def handles_an_error() -> bool:
    """Whether the main thread is in an ``except`` block, or cleaning up after an exception."""
    handled = sys._current_exceptions().get(threading.main_thread().ident or 0)
    return any(handled) if isinstance(handled, tuple) else handled is not None


class IdleMeter:
    """Adds up the time in which no thread of the process has computed. Off Linux that is all of it."""

    def __init__(self) -> None:
        self._idle = 0.0
        self._time = time.monotonic()
        self._used = _processor_times()

    def idle_seconds(self) -> float:
        """Take a reading, and return the total."""
        now, used = time.monotonic(), _processor_times()
        most = max((seconds - self._used.get(thread, 0.0) for thread, seconds in used.items()), default=0.0)
        if most < _BUSY_SHARE * (seconds := pauses.seconds_since(self._time)):
            self._idle += seconds
        self._time, self._used = now, used
        return self._idle


def _processor_times() -> dict[int, float]:
    times = {}
    for thread in map(int, os.listdir("/proc/self/task") if os.path.isdir("/proc/self/task") else ()):
        with contextlib.suppress(OSError):
            times[thread] = time.clock_gettime(~thread << 3 | 6)  # Linux's number for a thread's clock.
    times.pop(threading.get_native_id(), None)
    return times
