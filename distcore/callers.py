"""On whose behalf a call is made.

Threads reach their calls in another order on each rank. A job's *home* is the thread that joined it, and the
program's other threads are *visitors*. A call that ranks compare carries its visitor's name. One that they
cannot compare, because a framework runs it behind the program, refuses visitors.
"""

import contextlib
import threading
from collections.abc import Iterator

from distcore.errors import UnsupportedError


class _Acting(threading.local):
    thread: threading.Thread | None = None


_acting = _Acting()
_homes: list[threading.Thread] = []
"""One for each open job of several processes."""


def origin() -> threading.Thread:
    """Return this thread, or the one for which it is acting."""
    return _acting.thread or threading.current_thread()


@contextlib.contextmanager
def acting_for(thread: threading.Thread) -> Iterator[None]:
    """Return a scope whose calls count as another thread's."""
    previous, _acting.thread = _acting.thread, thread
    try:
        yield
    finally:
        _acting.thread = previous


@contextlib.contextmanager
def at_home() -> Iterator[None]:
    """Return a scope in which this thread is the home of a job. Any thread may end it."""
    _homes.append(thread := origin())
    try:
        yield
    finally:
        _homes.remove(thread)


def is_home() -> bool:
    """Whether this very thread has joined a job."""
    return threading.current_thread() in _homes


def visitor() -> threading.Thread | None:
    """Return the thread that is calling, if it is a visitor."""
    thread = origin()
    # A framework's own thread, as in a backward pass on a GPU, acts for the program and has no name.
    return None if thread in _homes or not _homes or thread.name.startswith("Dummy-") else thread


def unique_name(thread: threading.Thread) -> str:
    """Return the name by which other ranks know a visitor."""
    if any(other.name == thread.name and other is not thread for other in threading.enumerate()):
        raise UnsupportedError(
            f"Several threads are named {thread.name!r}, so ranks cannot tell their calls apart. Give each "
            "thread that communicates a name of its own, which is the same on all ranks."
        )
    return thread.name


def require_home(action: str, remedy: str = "") -> None:
    """Refuse a visitor. `remedy` is a sentence that offers another way."""
    if (thread := visitor()) is not None:
        raise UnsupportedError(
            f"{action} works only on the thread that called dc.init, {_homes[-1].name!r}, and not on "
            f"{thread.name!r}: one thread's data could meet another's on a different rank. Make the call "
            f"there, or call dc.init on the thread that does the work. {remedy}".rstrip()
        )
