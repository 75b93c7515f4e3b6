"""Finding ranks that wait for each other in different groups or lanes, where their calls are never compared.

They passed different axes or meshes, or one started a reduction that another ran at once. While rank 0 is
blocked, it asks all ranks what they wait in. If all are blocked and no group is complete, it is a deadlock.
"""

import collections
import threading
from typing import Any, NamedTuple

from distcore.control.checks import table
from distcore.control.overlay import Requests, unpack_ranks

BLOCKED, DESCRIBE, FAIL, ABORT = "blocked", "describe", "fail", "abort"
"""The requests: for a rank's `Blocked` calls; for the first one in full; to store an error; to raise it."""

_PAUSE_SECONDS = 0.5
_ADVICE = (
    "Each waits for a rank that is in another call. Make the same calls, along the same axes, in the same "
    "order on every rank. This job refuses further calls."
)


class Blocked(NamedTuple):
    """A call that waits for the rest of its group."""

    lane: int
    ranks: Any
    """From `pack_ranks`."""
    since: float
    digest: int
    line: str


class DeadlockDetector:
    """Runs on a thread of rank 0."""

    def __init__(self, requests: Requests) -> None:
        self._requests = requests
        self._straggler: int | None = None
        """A rank that was not blocked at the last search. Until it is, no other rank is asked."""
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="distcore-deadlock", daemon=True)
        self._thread.start()

    def close(self) -> None:
        """End the thread, once it has told all ranks of anything that it has found."""
        self._closed.set()
        self._thread.join()

    def _watch(self) -> None:
        while not self._closed.wait(_PAUSE_SECONDS):
            calls = self._search()
            # Each call has its start time, so two equal searches prove that all were blocked at one moment.
            if calls and _no_group_is_complete(calls) and calls == self._search():
                # All have the error before any raises it, or they would blame the first to leave.
                self._ask(FAIL, text := self._message(calls))
                self._ask(ABORT, text)
                return

    def _ask(self, topic: str, argument: Any = None, ranks: list[int] | None = None) -> dict[int, Any]:
        """Return the replies of some ranks, by default all, and then this rank's own."""
        return self._requests.ask(topic, argument, ranks) | {0: self._requests.handlers[topic](argument)}

    def _search(self) -> list[list[Blocked]]:
        """Return the calls of each rank if all ranks are blocked, and otherwise nothing."""
        if not self._requests.handlers[BLOCKED](None):
            self._straggler = None
            return []
        if self._straggler and not self._ask(BLOCKED, ranks=[self._straggler]).get(self._straggler):
            return []
        replies, ranks = self._ask(BLOCKED), range(self._requests.size)
        self._straggler = next((rank for rank in ranks if not replies.get(rank)), None)
        return (
            [[Blocked(*call) for call in replies[rank]] for rank in ranks] if self._straggler is None else []
        )

    def _message(self, calls: list[list[Blocked]]) -> str:
        members: dict[Any, list[int]] = {}
        for rank, (call, *_) in enumerate(calls):
            members.setdefault((call.digest, call.line, unpack_ranks(call.ranks)), []).append(rank)
        described = self._ask(DESCRIBE, ranks=[ranks[0] for ranks in members.values()][: table.MAX_ROWS])
        rows = []
        for (_, line, group), ranks in members.items():
            if spelled := described.get(ranks[0]):
                spelled = spelled | {"options": spelled["options"] | {"group": str(list(group))}}
            rows.append(table.Row(ranks, spelled, line))
        return table.report(rows, _ADVICE)


def _no_group_is_complete(calls: list[list[Blocked]]) -> bool:
    present = collections.Counter((call.lane, unpack_ranks(call.ranks)) for own in calls for call in own)
    return all(count < len(ranks) for (_, ranks), count in present.items())
