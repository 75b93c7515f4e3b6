"""On whose behalf a call is made.

Threads reach their calls in another order on each rank. While a process is in a job of several, its *home* is
the thread that joined, and the program's other threads are *visitors*. A call that ranks compare carries its
visitor's name. One that they cannot compare, because a framework runs it behind the program, refuses them.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator

from distcore.errors import UnsupportedError


class _Acting(threading.local):
    thread: threading.Thread | None = None
    has_namesake = False


_acting = _Acting()
_homes: list[threading.Thread] = []
"""The home, once for each open job. Jobs share the framework's queues, so they cannot have different ones."""


def _origin() -> threading.Thread:
    """Return this thread, or the one for which it is acting."""
    return _acting.thread or threading.current_thread()


def hand_over(task: Callable[[], None]) -> Callable[[], None]:
    """Return a task for a worker, whose calls count as this thread's, even if that has ended by then."""
    thread = _origin()
    has_namesake = visitor() is not None and _has_namesake(thread)

    def run() -> None:
        _acting.thread, _acting.has_namesake = thread, has_namesake
        try:
            task()
        finally:
            _acting.thread = None

    return run


@contextlib.contextmanager
def at_home() -> Iterator[None]:
    """Return the scope of a job that this thread joins. Any thread may end it."""
    thread = threading.current_thread()
    for home in _homes[:1]:
        if home is not thread:
            raise UnsupportedError(
                f"dc.init on thread {thread.name!r}: thread {home.name!r} has a runtime open. Close that "
                "first, or call dc.init only on the thread that does the work."
            )
    _homes.append(thread)
    try:
        yield
    finally:
        _homes.pop()


def is_home() -> bool:
    """Whether this is the home itself, and not a worker or a framework's thread that acts for it."""
    return threading.current_thread() in _homes


def visitor() -> threading.Thread | None:
    """Return the thread that is calling, if it is a visitor."""
    thread = _origin()
    # A framework's own thread, as in a backward pass on a GPU, acts for the program and has no name.
    return None if thread in _homes or not _homes or thread.name.startswith("Dummy-") else thread


def unique_name(thread: threading.Thread) -> str:
    """Return the name by which other ranks know the visitor that is calling."""
    if _has_namesake(thread):
        raise UnsupportedError(
            f"Several threads are named {thread.name!r}, so ranks cannot tell their calls apart. Give each "
            "thread that communicates a name of its own, which is the same on all ranks."
        )
    return thread.name


def _has_namesake(thread: threading.Thread) -> bool:
    if thread is _acting.thread:
        return _acting.has_namesake
    return any(each.name == thread.name and each is not thread for each in threading.enumerate())


def require_owner_thread(action: str, remedy: str = "") -> None:
    """Refuse any thread but the owner, which called `dc.init`. `remedy` is a sentence with another way."""
    if (thread := visitor()) is not None:
        for home in _homes[:1]:
            raise UnsupportedError(
                f"{action} works only on the thread that called dc.init, {home.name!r}, and not on "
                f"{thread.name!r}: one thread's data could meet another's on a different rank. Make the call "
                f"there, or move dc.init to the thread that does the work. {remedy}".rstrip()
            )


def require_owner_thread_to_compile(name: str) -> None:
    """Refuse a visitor that is tracing a call."""
    require_owner_thread(f"Compiled code that calls {name}")


def acts_for_owner() -> bool:
    """Whether this is the owner thread, which called `dc.init`, or a thread that works for it."""
    return visitor() is None
