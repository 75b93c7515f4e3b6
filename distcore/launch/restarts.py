"""Whether a failed job starts again, and on which processes. Node 0 decides for all."""

import math
import time
from collections.abc import Callable, Collection, Iterable
from typing import Any

import attrs

from distcore.launch.job import LocalJob
from distcore.launch.nodes import NodeStore
from distcore.launch.outcome import Outcome

HEALTHY_SECONDS = 3600.0
"""If an attempt fails after this long, that does not count as a repeat of the previous failure."""

_PAUSE_SECONDS = 1.0
"""Between attempts. A scheduler's signal may reach the ranks before the launcher, and then still counts."""
_ROUND_SECONDS = 0.2


def _to_slots(slots: Iterable[Iterable[int]]) -> tuple[tuple[int, ...], ...]:
    return tuple(map(tuple, slots))


@attrs.frozen
class Attempt:
    """One start of a job's processes."""

    number: int
    """How many restarts have led to it."""
    slots: tuple[tuple[int, ...], ...] = attrs.field(converter=_to_slots)
    """For each node, the local ranks of the first attempt whose places are still in use."""

    @property
    def size(self) -> int:
        return sum(map(len, self.slots))

    @property
    def nodes(self) -> list[int]:
        """Those that run processes."""
        return [node for node, slots in enumerate(self.slots) if slots]

    def first_rank(self, node: int) -> int:
        return sum(map(len, self.slots[:node]))


def follow(
    last: Attempt, failure: Outcome, seconds: float, present: Collection[int], minimum: int | None
) -> Attempt | None:
    """Return the attempt after one that failed, or None while it cannot do without the absent nodes."""
    slots = [list(own) if node in present else [] for node, own in enumerate(last.slots)]
    left = sum(map(len, slots))
    if left < (minimum or last.size):
        return None
    keeps_failing = last.number > 0 and seconds < HEALTHY_SECONDS
    if keeps_failing and left == last.size and left > (minimum or left):
        places = [(node, slot) for node, own in enumerate(slots) for slot in own]
        on_its_node = [place for place in places if place[0] == failure.node]
        known = failure.rank is not None and failure.rank < len(places)
        node, slot = places[failure.rank or 0] if known else (on_its_node or places)[-1]
        slots[node].remove(slot)
    return Attempt(last.number + 1, slots)


@attrs.define
class RestartCoordinator:
    """The launchers' decisions between attempts. All nodes make the same calls."""

    _job: LocalJob
    _nodes: NodeStore
    _stopped: Callable[[], Outcome | None]
    _say: Callable[[str], None]
    _last: Attempt | None = None
    _failure: Outcome = attrs.Factory(Outcome)
    _began: float = -math.inf
    _ended: float = -math.inf

    def next_attempt(self) -> Attempt | Outcome:
        """Wait until the next attempt can start and return it, or else why it cannot."""
        told = None
        while verdict := self._nodes.reduce(self._report(), self._plan):
            if "outcome" in verdict:
                return Outcome(**verdict["outcome"])
            if "attempt" in verdict:
                self._last, self._began = Attempt(**verdict["attempt"]), time.monotonic()
                self._nodes.begin()
                for node, slots in enumerate(self._last.slots):
                    if node and not slots:
                        self._nodes.dismiss(node)
                return self._last
            if verdict["waiting"] not in (None, told):
                self._say(told := verdict["waiting"])
            time.sleep(_ROUND_SECONDS)
        lost = Outcome(1, "the launcher was lost", node=0)
        return lost if self._last else self._nodes.failure or lost

    def review(self, own: Outcome) -> tuple[Outcome, bool]:
        """Return the root cause of a failed attempt, given this node's view, and whether a restart is due."""
        self._ended = time.monotonic()
        verdict = self._nodes.reduce(self._report() | {"evidence": own.evidence}, self._judge)
        if verdict is None:
            heard = self._nodes.failure
            return own if heard is None or heard.node == self._nodes.number else heard, False
        self._failure = Outcome(**verdict["outcome"])
        return self._failure, verdict["restart"]

    def _report(self) -> dict[str, Any]:
        stop = self._stopped()
        return {
            "processes": self._job.processes or 1,
            "stop": stop and attrs.asdict(attrs.evolve(stop, node=self._nodes.number)),
        }

    def _judge(self, reports: dict[int, Any]) -> dict[str, Any]:
        failure, last = self._nodes.failure or Outcome(), self._last
        evidence = reports.get(failure.node or 0, {}).get("evidence", ())
        ruled_out = failure.final or any(report["stop"] for report in reports.values())
        return {
            "outcome": attrs.asdict(attrs.evolve(failure, evidence=evidence)),
            "restart": last is not None and last.number < self._job.max_restarts and not ruled_out,
        }

    def _plan(self, reports: dict[int, Any]) -> dict[str, Any]:
        if stops := [report["stop"] for report in reports.values() if report["stop"]]:
            return {"outcome": stops[0]}
        if self._last is None:
            if self._nodes.failure:
                return {"outcome": attrs.asdict(self._nodes.failure)}
            return {"attempt": attrs.asdict(Attempt(0, [range(r["processes"]) for r in reports.values()]))}
        waited = time.monotonic() - self._ended
        attempt = follow(
            self._last, self._failure, self._ended - self._began, reports, self._job.min_processes
        )
        if attempt and waited > _PAUSE_SECONDS:
            return {"attempt": attrs.asdict(attempt)}
        return self._wait([node for node in self._last.nodes if node not in reports], attempt is None, waited)

    def _wait(self, absent: list[int], needed: bool, waited: float) -> dict[str, Any]:
        patience = self._job.node.join_timeout
        names = f"node {', '.join(map(str, absent[:20]))}{' and others' * (len(absent) > 20)}"
        if needed and waited > patience:
            reason = (
                f"{names} did not come back within {patience:g} s, and the job cannot do with fewer processes"
            )
            return {"outcome": attrs.asdict(Outcome(self._failure.code, reason))}
        self._nodes.readmit(absent)
        return {
            "waiting": f"waiting up to {patience:g} s for {names} to be started again" if needed else None
        }
