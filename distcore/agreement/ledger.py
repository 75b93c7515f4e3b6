"""Comparing what input threads see, which cannot wait for the other ranks."""

import collections
import re
import threading
from collections.abc import Callable
from typing import Any

ENTRY = "entry"
"""The question that asks a rank for one of its digests."""

_KEPT = 4096


class Ledger:
    """Each rank notes its digests, and asks its neighbours for theirs. The later of two sees a difference."""

    def __init__(self, ask: Callable[[int, Any], Any], rank: int, world_size: int) -> None:
        self._ask = ask
        self._neighbours = [other for other in (rank - 1, rank + 1) if 0 <= other < world_size]
        self._entries: collections.OrderedDict[str, int] = collections.OrderedDict()
        self._threads: collections.Counter[str] = collections.Counter()
        self._mine = threading.local()
        self._lock = threading.Lock()

    def differs(self, digest: int) -> int | None:
        """Note this thread's next digest, and return a rank that is known to have had another there."""
        thread, mine = threading.current_thread(), self._mine
        role = _role(thread)
        with self._lock:
            if not hasattr(mine, "name"):
                self._threads[role] += 1
                mine.name, mine.count, mine.is_alone = f"{role} {self._threads[role]}", 0, True
            mine.count += 1
            # Work may fall to another thread of a pool on each rank.
            mine.is_alone &= not any(
                _role(each) == role for each in threading.enumerate() if each is not thread
            )
            if not mine.is_alone:
                return None
            self._entries[key := f"{mine.name} {mine.count}"] = digest
            if len(self._entries) > _KEPT:
                self._entries.popitem(last=False)
        return next(
            (rank for rank in self._neighbours if self._ask(rank, [ENTRY, key]) not in (None, digest)), None
        )

    def entry(self, key: str) -> int | None:
        """Answer a neighbour."""
        return self._entries.get(key)


def _role(thread: threading.Thread) -> str:
    """Python numbers its threads, and ranks may have started different numbers of others."""
    return re.sub(r"\d+", "", thread.name)
