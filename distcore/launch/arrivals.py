"""Finding the straggler of each collective of one attempt: the rank that arrived last, or never."""

from collections import defaultdict
from collections.abc import Iterable

from distcore.cluster.journal import Event


class Arrivals:
    """Takes every rank's events, in any order, before it is asked about any."""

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
