"""Checking that ranks read the same batches, on input threads, which must not block on a collective."""

import collections
import re
import threading

from distcore.control.overlay import Requests

_KEPT = 4096
_ANSWER_SECONDS = 1.0
_ROUND = 8
"""A pool is compared after this many batches for each of its threads."""


class DigestLog:
    """Records digests, and asks the adjacent ranks for theirs. The slower of two ranks sees a difference."""

    def __init__(self, requests: Requests, rank: int) -> None:
        self._requests = requests
        self._neighbours = [other for other in (rank - 1, rank + 1) if 0 <= other < requests.size]
        self._entries: collections.OrderedDict[str, int] = collections.OrderedDict()
        self._threads: collections.Counter[str] = collections.Counter()
        self._mine = threading.local()
        self._lock = threading.Lock()
        self._pools: dict[str, list[int]] = {}
        """The first digests of the threads that share a role."""
        requests.handlers["digest"] = self._entries.get
        requests.handlers["pool"] = lambda asked: self._pools.get(asked[0], [])[: asked[1]]

    def differs(self, digest: int) -> int | None:
        """Record this thread's next digest. Return a rank that has recorded another in that position."""
        thread, mine = threading.current_thread(), self._mine
        role = _role(thread)
        with self._lock:
            if not hasattr(mine, "name"):
                self._threads[role] += 1
                mine.name, mine.count, mine.is_alone = f"{role} {self._threads[role]}", 0, True
            mine.count += 1
            workers = sum(_role(each) == role for each in threading.enumerate())
            mine.is_alone &= workers == 1
            if mine.is_alone:
                self._entries[key := f"{mine.name} {mine.count}"] = digest
            if len(self._entries) > _KEPT:
                self._entries.popitem(last=False)
        if not mine.is_alone:
            return self._pool_differs(role, digest, _ROUND * workers)
        theirs = self._requests.ask("digest", key, self._neighbours, _ANSWER_SECONDS)
        return next((rank for rank in self._neighbours if theirs.get(rank) not in (None, digest)), None)

    def _pool_differs(self, role: str, digest: int, window: int) -> int | None:
        """A pool orders its tasks differently on each rank, so return one that has none of these batches."""
        with self._lock:
            if len(digests := self._pools.setdefault(role, [])) == _KEPT:
                return None
            digests.append(digest)
            if (count := len(digests)) % window:
                return None
            latest = set(digests[-window:])
        theirs = self._requests.ask("pool", [role, count], self._neighbours, _ANSWER_SECONDS)
        caught_up = (rank for rank in self._neighbours if len(theirs.get(rank) or ()) == count)
        return next((rank for rank in caught_up if latest.isdisjoint(theirs[rank])), None)


def _role(thread: threading.Thread) -> str:
    """Return a thread's name without its digits, which depend on how many threads the rank has started."""
    return re.sub(r"\d+", "", thread.name)
