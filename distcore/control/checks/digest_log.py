"""Checking that ranks read the same batches, on input threads, which must not block on a collective."""

import collections
import re
import threading

from distcore.control.overlay import Requests

_KEPT = 4096
_ANSWER_SECONDS = 1.0


class DigestLog:
    """Records digests, and asks the adjacent ranks for theirs. The slower of two ranks sees a difference."""

    def __init__(self, requests: Requests, rank: int) -> None:
        self._requests = requests
        self._neighbours = [other for other in (rank - 1, rank + 1) if 0 <= other < requests.size]
        self._entries: collections.OrderedDict[str, int] = collections.OrderedDict()
        self._threads: collections.Counter[str] = collections.Counter()
        self._mine = threading.local()
        self._lock = threading.Lock()
        requests.handlers["digest"] = self._entries.get

    def differs(self, digest: int) -> int | None:
        """Record this thread's next digest. Return a rank that has recorded another in that position."""
        thread, mine = threading.current_thread(), self._mine
        role = _role(thread)
        with self._lock:
            if not hasattr(mine, "name"):
                self._threads[role] += 1
                mine.name, mine.count, mine.is_alone = f"{role} {self._threads[role]}", 0, True
            mine.count += 1
            # A pool may give a task to another thread on each rank, so its threads are not compared.
            mine.is_alone &= not any(
                _role(each) == role for each in threading.enumerate() if each is not thread
            )
            if not mine.is_alone:
                return None
            self._entries[key := f"{mine.name} {mine.count}"] = digest
            if len(self._entries) > _KEPT:
                self._entries.popitem(last=False)
        theirs = self._requests.ask("digest", key, self._neighbours, _ANSWER_SECONDS)
        return next((rank for rank in self._neighbours if theirs.get(rank) not in (None, digest)), None)


def _role(thread: threading.Thread) -> str:
    """Return a thread's name without its digits, which depend on how many threads the rank has started."""
    return re.sub(r"\d+", "", thread.name)
