"""Reporting how far a long operation has got."""

import threading
from collections.abc import Callable

Progress = Callable[[int, int], None]
"""Is told how many bytes are done, and how many there are in all."""


def silent(done: int, total: int) -> None:
    """Report nothing."""


def counter(progress: Progress, total: int) -> Callable[[int], None]:
    """Return a function that takes each further number of bytes, and reports the sum."""
    done, lock = 0, threading.Lock()

    def advance(count: int) -> None:
        nonlocal done
        with lock:
            done += count
            progress(done, total)

    return advance
