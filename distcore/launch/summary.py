"""The closing table of a traced job: who spent how long communicating, and for whom the others waited."""

from collections import defaultdict
from collections.abc import Iterable

import attrs

from distcore.cluster.journal import MAX_EVENTS, Event
from distcore.tables import aligned

_MAX_ROWS = 32
_HEADINGS = ("", "collectives", "MiB", "communicating", "of its time", "waiting", "kept others waiting")


class Arrivals:
    """Finds each collective's straggler: the rank that arrived last, or never. Add all events first."""

    def __init__(self) -> None:
        self._names: dict[int, str] = {}
        self._last: dict[tuple[str, int], tuple[int, str]] = {}
        self._reached: dict[str, dict[str, int]] = defaultdict(dict)
        """For each group, the number of each process's latest collective."""

    def add(self, rank: int, name: str, events: Iterable[Event]) -> None:
        """Record some events of a rank. Even with no events, the rank counts as a member."""
        self._names[rank] = name
        for event in events:
            if event.turn:
                key, arrival = (event.group, event.turn), (event.start, name)
                self._last[key] = max(self._last.get(key, arrival), arrival)
                reached = self._reached[event.group]
                reached[name] = max(reached.get(name, 0), event.turn)

    def awaited(self, name: str, event: Event, end: int) -> tuple[str, int] | None:
        """Return for whom a process waited in a collective that it left at `end`, and until when."""
        reached = self._reached[event.group]
        # A rank can have failed to arrive only at the last collective. Earlier gaps are overwritten events.
        if event.turn == reached[name]:
            for member in self._members(event):
                if reached.get(member, 0) < event.turn:
                    return member, end
        start, last = self._last[event.group, event.turn]
        return None if last == name else (last, min(start, end))

    def _members(self, event: Event) -> list[str]:
        """The event lists only some of a large group, and the others are known from earlier collectives."""
        listed, seen = event.ranks.split(","), self._reached[event.group]
        return [
            name
            for rank, name in sorted(self._names.items())
            if name in seen or listed == ["all"] or str(rank) in listed
        ]


@attrs.define
class _Totals:
    """One process's totals, with times in nanoseconds. Collectives that overlap count once."""

    collectives: int = 0
    nbytes: int = 0
    communicating: int = 0
    active: int = 0
    waiting: int = 0
    awaited: int = 0
    busy_until: int = 0
    active_until: int = 0
    waiting_until: int = 0


class TraceSummary:
    """Sums up the events of each process, which come in the order of their starts."""

    def __init__(self) -> None:
        self._totals: dict[str, _Totals] = defaultdict(_Totals)
        self._order: dict[str, None] = {}
        self._cut = False

    def begin(self, name: str) -> None:
        """Start on a process's events of one attempt."""
        self._order[name] = None
        self._totals[name].active_until = 0

    def count(self, name: str, event: Event, end: int) -> None:
        totals = self._totals[name]
        self._cut |= event.number > MAX_EVENTS
        totals.active += max(end - (totals.active_until or event.start), 0)
        totals.active_until = max(totals.active_until, end)
        if event.turn:
            totals.collectives += 1
            totals.nbytes += event.nbytes
            totals.communicating += max(end - max(totals.busy_until, event.start), 0)
            totals.busy_until = max(totals.busy_until, end)

    def count_wait(self, name: str, awaited: str, start: int, end: int) -> None:
        totals = self._totals[name]
        nanoseconds = max(end - max(totals.waiting_until, start), 0)
        totals.waiting_until = max(totals.waiting_until, end)
        totals.waiting += nanoseconds
        self._totals[awaited].awaited += nanoseconds

    def lines(self) -> list[str]:
        """Return the table and its conclusion. Of many processes, it lists those most waited for."""
        if not any(totals.collectives for totals in self._totals.values()):
            return ["distcore: no collective was recorded; those that a framework compiles are not seen"]
        ranking = sorted(self._order, key=lambda name: -self._totals[name].awaited)
        rows = [_HEADINGS, *(self._row(name) for name in self._order if name in ranking[:_MAX_ROWS])]
        lines = aligned(rows, indent=4, numbers=True)
        if len(ranking) > _MAX_ROWS:
            lines.append(f"    and {len(ranking) - _MAX_ROWS} more, for which the others waited less")
        if self._cut:
            lines.append(f"distcore: only the last {MAX_EVENTS:,} events of each process were kept")
        if waiting := sum(totals.waiting for totals in self._totals.values()):
            most = self._totals[ranking[0]].awaited
            lines.append(
                f"distcore: the others waited most for {ranking[0]}: {most / 1e9:.3f} s, "
                f"{most / waiting:.0%} of all waiting"
            )
        return lines

    def _row(self, name: str) -> tuple[str, ...]:
        totals = self._totals[name]
        return (
            name,
            str(totals.collectives),
            f"{totals.nbytes / 2**20:.1f}",
            f"{totals.communicating / 1e9:.3f} s",
            f"{totals.communicating / max(totals.active, 1):.0%}",
            f"{totals.waiting / 1e9:.3f} s",
            f"{totals.awaited / 1e9:.3f} s",
        )
