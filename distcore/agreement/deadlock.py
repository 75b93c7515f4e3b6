"""Finding ranks that wait for each other in different rounds, where no comparison can take place.

They passed different axes or meshes, or one started a reduction that another ran at once. While rank 0 waits,
it asks the others whether they do. If all wait, and no round has all its members, none ever will.
"""

import threading
from collections.abc import Callable
from typing import Any

from distcore.agreement.table import Row, report

WAITS, FAIL, STOP = "waits", "fail", "stop"
"""The questions: in which rounds the rank is stuck, if it is; to take an error; and to raise it."""

_PAUSE_SECONDS = 0.5
_ADVICE = (
    "Each waits for a rank that is in another call. Make the same calls, along the same axes, in the same "
    "order on every rank. This job refuses further calls."
)


class Inquest:
    """Runs on a thread of rank 0."""

    def __init__(self, ask: Callable[[int, Any], Any], world_size: int) -> None:
        self._ask = ask
        self._ranks = range(world_size)
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="distcore-deadlock", daemon=True)
        self._thread.start()

    def close(self) -> None:
        """End the thread, once it has told all ranks of anything that it has found."""
        self._closed.set()
        self._thread.join()

    def _watch(self) -> None:
        while not self._closed.wait(_PAUSE_SECONDS):
            waits = self._everyones_waits()
            # Each wait has its time, so two equal sweeps prove that all were waiting at one moment.
            if waits and _none_can_end(waits) and waits == self._everyones_waits():
                # All have the error before any raises, or they would blame the first to leave.
                for question in ([FAIL, _message(waits)], [STOP]):
                    for rank in reversed(self._ranks):
                        self._ask(rank, question)
                return

    def _everyones_waits(self) -> list[list[Any]]:
        waits = []
        for rank in self._ranks:
            waits.append(self._ask(rank, [WAITS]))
            if not waits[-1]:
                return []
        return waits


def _none_can_end(waits: list[list[Any]]) -> bool:
    present: dict[tuple[int, ...], int] = {}
    for wait in (wait for own in waits for wait in own):
        key = wait["lane"], *wait["ranks"]
        present[key] = present.get(key, 0) + 1
    return all(count < len(ranks) for (_, *ranks), count in present.items())


def _message(waits: list[list[Any]]) -> str:
    rows: dict[Any, Row] = {}
    members: dict[Any, list[int]] = {}
    for rank, (wait, *_) in enumerate(waits):
        key = wait["digest"], wait["line"], tuple(wait["ranks"])
        members.setdefault(key, []).append(rank)
        call = wait["call"] | {"options": wait["call"]["options"] | {"group": str(wait["ranks"])}}
        rows[key] = Row(members[key], call, wait["line"])
    return report(list(rows.values()), _ADVICE)
