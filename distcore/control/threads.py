"""Which of the program's threads may communicate.

Threads reach their calls in another order on each rank. While a process is in a job of several, the thread
that called `dc.init` is its *owner thread*. Ranks compare a call from any other thread under that thread's
name. A call that they cannot compare, because a framework runs it in the background, is for the owner only.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator

from distcore.errors import UnsupportedError


class _Acting(threading.local):
    thread: threading.Thread | None = None
    has_namesake = False


_acting = _Acting()
_owners: list[threading.Thread] = []
"""The owner thread, once for each open job. Jobs share the framework's queues, so all have the same."""


def _origin() -> threading.Thread:
    """Return this thread, or the one for which it is acting."""
    return _acting.thread or threading.current_thread()


def hand_over(task: Callable[[], None]) -> Callable[[], None]:
    """Return a task for a worker, whose calls count as this thread's, even if that has ended by then."""
    thread = _origin()
    has_namesake = other_thread() is not None and _has_namesake(thread)

    def run() -> None:
        _acting.thread, _acting.has_namesake = thread, has_namesake
        try:
            task()
        finally:
            _acting.thread = None

    return run


@contextlib.contextmanager
def owning_job() -> Iterator[None]:
    """Return the scope of a job that this thread joins. Any thread may end it."""
    thread = threading.current_thread()
    for owner in _owners[:1]:
        if owner is not thread:
            raise UnsupportedError(
                f"dc.init on thread {thread.name!r}: thread {owner.name!r} has a runtime open. Close that "
                "first, or call dc.init only on the thread that does the work."
            )
    _owners.append(thread)
    try:
        yield
    finally:
        _owners.pop()


def is_owner_thread() -> bool:
    """Whether this is the owner thread itself, and not a worker or a framework's thread that acts for it."""
    return threading.current_thread() in _owners


def other_thread() -> threading.Thread | None:
    """Return the thread that is calling, unless it is the owner thread or acts for it."""
    thread = _origin()
    # A framework's own thread, as in a backward pass on a GPU, acts for the program and has no name.
    return None if thread in _owners or not _owners or thread.name.startswith("Dummy-") else thread


def unique_name(thread: threading.Thread) -> str:
    """Return the name by which other ranks know a thread that is calling."""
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
    if (thread := other_thread()) is not None:
        for owner in _owners[:1]:
            raise UnsupportedError(
                f"{action} works only on the thread that called dc.init, {owner.name!r}, and not on "
                f"{thread.name!r}: one thread's data could meet another's on a different rank. Make the call "
                f"there, or move dc.init to the thread that does the work. {remedy}".rstrip()
            )


def require_owner_thread_to_compile(name: str) -> None:
    """Refuse to trace a call on any thread but the owner."""
    require_owner_thread(f"Compiled code that calls {name}")


def acts_for_owner() -> bool:
    """Whether this is the owner thread, which called `dc.init`, or a thread that works for it."""
    return other_thread() is None
