"""Finding a rank that has launched a predicted call, while another waits in a different one.

The two never compare those calls. But a lane has one order, so of two ranks, one must be at least as far as
the other in every group that they share. A rank that waits asks its neighbours how far they are.
"""

import operator
import time
from typing import Any

from distcore import activity
from distcore.control.checks import table
from distcore.control.checks.calls import Call
from distcore.control.checks.checker import IN_A_STEP
from distcore.control.checks.lanes import Lanes
from distcore.control.overlay import Requests, neighbours_of

_TOPIC = "progress"
_FIRST_SECONDS = 0.5
"""A call is looked into after this long, and again whenever its wait has doubled."""


class OrderCheck:
    """One rank's, for the caller's lane. The watchdog calls `look` at intervals."""

    def __init__(self, requests: Requests, lanes: Lanes[Call]) -> None:
        self._requests = requests
        self._lanes = lanes
        self._neighbours = neighbours_of(lanes.rank, requests.size)
        self._due: tuple[activity.Span | None, float] = None, 0.0
        requests.handlers[_TOPIC] = lambda rank: [self._progress_with(rank), _row(lanes.each[0].latest)]

    def look(self) -> None:
        """Fail the job if a neighbour has made the calls that it shares with this rank in another order."""
        lanes = self._lanes
        if not lanes.has_routine_calls or (call := lanes.each[0].holder) is None or not (span := call.span):
            return
        waited = time.monotonic() - span.start
        if span.waited is not None or waited < (self._due[1] if self._due[0] is span else _FIRST_SECONDS):
            return
        self._due = span, 2 * waited
        replies = self._requests.ask(_TOPIC, lanes.rank, self._neighbours, _FIRST_SECONDS)
        for rank, (theirs, row) in sorted((rank, reply) for rank, reply in replies.items() if reply):
            if _cross(self._progress_with(rank), theirs):
                rows = [table.Row([lanes.rank], *_row(lanes.each[0].latest)), table.Row([rank], *row)]
                lanes.end_job(table.report(sorted(rows, key=lambda each: each.ranks[0]), IN_A_STEP))
                return

    def _progress_with(self, rank: int) -> dict[str, tuple[int, int]]:
        progress = self._lanes.each[0].progress.copy()  # In one step, since the program may be going on.
        return {group.key: counts for group, counts in progress.items() if rank in group.ranks}


def _row(call: Call | None) -> tuple[Any, str]:
    return (call.description.spelled_out(), call.span.line) if call and call.span else (None, "")


def _cross(ours: dict[str, Any], theirs: dict[str, Any]) -> bool:
    """Whether each is ahead of the other somewhere. Without a predicted call, that is a plain deadlock."""
    leads = [list(map(operator.sub, ours.get(key, (0, 0)), theirs.get(key, (0, 0)))) for key in ours | theirs]
    every = [lead for pair in leads for lead in pair]
    return any(skipped for _, skipped in leads) and min(every) < 0 < max(every)
