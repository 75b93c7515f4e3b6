"""Each rank's connections to a few neighbours, and requests that travel over them.

No rank is special, so the overlay keeps working while any rank, including rank 0, is paused or has left.
"""

import contextlib
import itertools
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from distcore.control.connection import Connection
from distcore.control.messenger import Messenger
from distcore.control.monitor import Monitor
from distcore.errors import CommunicationError

ANSWER_SECONDS = 2.0

_NEAR = 8
_CONNECT_SECONDS = 25.0
"""The ranks have just exchanged addresses, so one that takes longer than this has a fault."""


def neighbours_of(rank: int, size: int) -> list[int]:
    """Return a rank's neighbours: all other ranks in a small job, and about 2 log2(size) in a large one."""
    steps = {*range(1, _NEAR), *(1 << power for power in range(size.bit_length()))}
    return sorted({(rank + sign * step) % size for step in steps for sign in (1, -1)} - {rank})


def connect_neighbours(messenger: Messenger) -> dict[int, Connection]:
    """Return a connection to each neighbour. All ranks call this."""
    rank, deadline, connections = messenger.rank, time.monotonic() + _CONNECT_SECONDS, {}
    with contextlib.ExitStack() as cleanup:
        for other in neighbours_of(rank, len(messenger.addresses)):
            get = messenger.connect if other < rank else messenger.take
            try:
                connections[other] = cleanup.enter_context(
                    contextlib.closing(get(other, "overlay", deadline))
                )
            except OSError:
                raise CommunicationError(
                    f"Rank {other}, at {messenger.addresses[other].host}, joined and then did not connect "
                    f"with rank {rank} within {_CONNECT_SECONDS:g} s. Check that it is running, and that no "
                    "firewall stands between the hosts."
                ) from None
        cleanup.pop_all()
    return connections


class Requests:
    """Asks other ranks, whose monitor threads answer whatever their programs are doing.

    A request to all crosses each connection at most once in each direction, and records its path. Each reply
    goes back along that path, to the asking rank alone.
    """

    def __init__(
        self,
        rank: int,
        size: int,
        monitor: Monitor,
        changed: threading.Condition,
        excused: Callable[[int], bool],
    ) -> None:
        """Nobody waits for the reply of a rank that is `excused`. Notify `changed` when one becomes so."""
        self.handlers: dict[str, Callable[[Any], Any]] = {}
        """For each topic, the function from a request's argument to the reply. Other topics get None."""
        self.size = size
        self._rank = rank
        self._monitor = monitor
        self._changed = changed
        self._excused = excused
        self._paths = {other: [rank, other] for other in neighbours_of(rank, size)}
        self.is_full_mesh = len(self._paths) == size - 1
        self._serials = itertools.count(1)
        self._last_seen: dict[int, int] = {}
        """The serial number of each rank's latest request to all."""
        self._replies: dict[int, dict[int, Any]] = {}

    def ask(
        self,
        topic: str,
        argument: Any = None,
        ranks: Iterable[int] | None = None,
        seconds: float = ANSWER_SECONDS,
    ) -> dict[int, Any]:
        """Return the replies by rank, giving up when `seconds` bring none. By default all others are asked.

        A rank that is no neighbour, and has never replied, can be reached only by asking all.
        """
        pending = [rank for rank in (range(self.size) if ranks is None else ranks) if rank != self._rank]
        to_all = not self.is_full_mesh and (ranks is None or not self._paths.keys() >= set(pending))
        tried: dict[int, dict[int, Any]] = {}

        def is_complete() -> bool:
            while pending and (
                self._excused(pending[-1]) or any(pending[-1] in each for each in tried.values())
            ):
                pending.pop()
            return not pending

        def hears_more(seconds: float) -> bool:
            before = sum(map(len, tried.values()))
            return self._changed.wait_for(
                lambda: is_complete() or sum(map(len, tried.values())) > before, seconds
            )

        # A rank that passed the request on may pause before it passes the replies back. A repeat avoids it.
        tries = 2 if to_all else 1
        with self._changed:
            for _ in range(tries):
                serial = next(self._serials)
                tried[serial] = self._replies[serial] = {}
                if to_all:
                    self._monitor.send(
                        self._monitor.connections, ["all", serial, [self._rank], topic, argument]
                    )
                for path in () if to_all else map(self._paths.__getitem__, pending):
                    self._monitor.send([path[1]], ["one", serial, path, topic, argument])
                # The replies of thousands of ranks take longer than any fixed time that suits a small job.
                while not is_complete() and hears_more(seconds / tries):
                    pass
                if is_complete():
                    break
            return {rank: reply for serial in tried for rank, reply in self._replies.pop(serial).items()}

    def on_message(self, message: list[Any]) -> None:
        """Forward or answer a request from `ask`, or forward or record a reply."""
        kind, serial, path, *content = message
        if kind == "all":
            if serial > self._last_seen.get(path[0], 0):
                self._last_seen[path[0]], path = serial, [*path, self._rank]
                self._monitor.send(set(self._monitor.connections) - set(path), [kind, serial, path, *content])
                self._reply(serial, path, *content)
        elif self._rank != path[-1 if kind == "one" else 0]:
            self._monitor.send([path[path.index(self._rank) + (1 if kind == "one" else -1)]], message)
        elif kind == "one":
            self._reply(serial, path, *content)
        else:
            with self._changed:
                if path[-1] not in self._monitor.connections:
                    self._paths[path[-1]] = path
                self._replies.get(serial, {})[path[-1]] = content[0]
                self._changed.notify_all()

    def _reply(self, serial: int, path: list[int], topic: str, argument: Any) -> None:
        handler = self.handlers.get(topic)
        self._monitor.send([path[-2]], ["reply", serial, path, handler and handler(argument)])


def pack_ranks(ranks: Sequence[int]) -> Any:
    """Return ranks as a JSON value, whose size is constant if they are evenly spaced."""
    if len(ranks) > 2 and ranks[1] > ranks[0]:
        spacing = [ranks[0], ranks[-1] + 1, ranks[1] - ranks[0]]
        if list(range(*spacing)) == list(ranks):
            return {"range": spacing}
    return list(ranks)


def unpack_ranks(packed: Any) -> Sequence[int]:
    """Undo `pack_ranks`. The result is hashable."""
    return range(*packed["range"]) if isinstance(packed, dict) else tuple(packed)
