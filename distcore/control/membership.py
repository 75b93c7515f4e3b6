"""Which ranks have left the job, whether it has failed, and where the other ranks are.

A healthy job sends nothing. The kernels tell whether a rank is alive: they close the connections of a process
that has died, and probe hosts that are quiet. Heartbeats would stop during any long call that holds the GIL.
"""

import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import attrs

from distcore.control import faults
from distcore.control.connection import Connection, UnreachableError
from distcore.control.faults import Fault, Snapshot, Status
from distcore.control.monitor import Monitor
from distcore.control.overlay import ANSWER_SECONDS, Requests, pack_ranks, unpack_ranks

_BATCH_SECONDS = 0.25
"""Departures are passed on together, at most this often."""


class Membership:
    """One rank's view of the job. The first fault that it hears of is final."""

    def __init__(
        self,
        rank: int,
        connections: Mapping[int, Connection],
        hosts: Sequence[str],
        status: Callable[[], Status],
    ) -> None:
        """`connections` lead to the neighbours, and `status` returns where this rank is."""
        self.fault: Fault | None = None
        self.gone: dict[int, Status] = {}
        """The other ranks that have said that they are leaving."""
        self.last_departure = 0.0
        self._rank = rank
        self._hosts = hosts
        self._status = status
        self._changed = threading.Condition()
        self._departed = 0
        """A bit for each rank that has left, this one included."""
        self._batch: dict[str, int] = {}
        """The bits that have yet to be passed on, by the last collective of those ranks."""
        self._next_batch = 0.0
        self._monitor = Monitor(self._on_message, self._on_lost, probe_hosts=True)
        self.requests = Requests(
            rank,
            len(hosts),
            self._monitor,
            self._changed,
            lambda other: bool(self.fault) or other in self.gone,
        )
        self.requests.handlers["status"] = lambda _: _pack(status())
        for other, connection in connections.items():
            self._monitor.add(other, connection)
        self._monitor.start(self._tick, 1.0 if self.requests.is_full_mesh else _BATCH_SECONDS)

    def declare(self, fault: Fault) -> Fault:
        """Tell all ranks of a fault, unless there is one already, and return the job's fault."""
        with self._changed:
            if self.fault is None:
                self.fault = fault
                fields = attrs.asdict(fault) | {"culprits": pack_ranks(fault.culprits)}
                self._monitor.send(self._monitor.connections, ["fault", fields])
                self._changed.notify_all()
            return self.fault

    def poll(self, own: Status) -> Snapshot:
        """Ask where every rank is, and give them a moment to answer."""
        answers = {} if self.fault else self._statuses(None, ANSWER_SECONDS)
        return Snapshot(self._rank, len(self._hosts), {**answers, **self.gone, self._rank: own})

    def lower_neighbour_waits(self, is_alike: Callable[[Status], bool]) -> bool:
        """Whether this rank can leave a `poll` to a lower neighbour, which is in a wait like its own.

        When thousands of ranks wait for one straggler, only the lowest then polls. In a small job all may.
        """
        if self.requests.is_full_mesh:
            return False
        lower = [other for other in list(self._monitor.connections) if other < self._rank]
        statuses = self._statuses(lower, ANSWER_SECONDS / 2).values()
        return any(status.awaited is not None and is_alike(status) for status in statuses)

    def wait_until(self, condition: Callable[[], object], seconds: float) -> None:
        """Wait until there is a fault, or a condition holds, or the time is up."""
        with self._changed:
            self._changed.wait_for(lambda: self.fault or condition(), seconds)

    def leave(self) -> None:
        """Tell all ranks that this one makes no more calls."""
        with self._changed:
            self._departed |= 1 << self._rank
            last = self._status().last
            self._batch[last] = self._batch.get(last, 0) | 1 << self._rank
            self._send_batch()

    def close(self) -> None:
        """End the monitor's thread and drop the connections."""
        self._send_batch()
        self._monitor.close()

    def _statuses(self, ranks: Iterable[int] | None, seconds: float) -> dict[int, Status]:
        return {
            rank: _unpack(each) for rank, each in self.requests.ask("status", None, ranks, seconds).items()
        }

    def _on_message(self, neighbour: int, message: list[Any]) -> None:
        if message[0] == "fault":
            self.declare(Fault(**message[1] | {"culprits": list(unpack_ranks(message[1]["culprits"]))}))
        elif message[0] == "left":
            for last, (lowest, bits) in message[1].items():
                self._note_departures(last, int(bits, 16) << lowest)
        else:
            self.requests.on_message(message)

    def _note_departures(self, last: str, bits: int) -> None:
        with self._changed:
            if new := bits & ~self._departed:
                self._departed |= new
                if not self.requests.is_full_mesh:
                    self._batch[last] = self._batch.get(last, 0) | new
                # A new dict, because other threads read the old one without the lock.
                self.gone = self.gone | dict.fromkeys(_ranks_in(new), Status("", last, left=True))
                self.last_departure = time.monotonic()
                self._changed.notify_all()

    def _tick(self) -> None:
        if time.monotonic() > self._next_batch:
            self._send_batch()

    def _send_batch(self) -> None:
        with self._changed:
            if batch := {last: _pack_bits(bits) for last, bits in self._batch.items()}:
                self._batch, self._next_batch = {}, time.monotonic() + _BATCH_SECONDS
                self._monitor.send(self._monitor.connections, ["left", batch])

    def _on_lost(self, rank: int, error: OSError) -> None:
        if rank in self.gone:
            return
        if isinstance(error, UnreachableError):
            host = self._hosts[rank]
            ranks = [other for other, theirs in enumerate(self._hosts) if theirs == host]
            self.declare(faults.unreachable(ranks, host, self._rank))
        else:
            self.declare(faults.died(rank))


def _pack(status: Status) -> list[Any]:
    awaited = None if status.awaited is None else pack_ranks(status.awaited)
    return [status.place, status.last, awaited, status.seconds]


def _unpack(fields: list[Any]) -> Status:
    place, last, awaited, seconds = fields
    return Status(place, last, None if awaited is None else unpack_ranks(awaited), seconds)


def _pack_bits(bits: int) -> tuple[int, str]:
    """Return the place of the lowest bit and the bits from there on, so that one rank takes one digit."""
    lowest = (bits & -bits).bit_length() - 1
    return lowest, f"{bits >> lowest:x}"


def _ranks_in(bits: int) -> Iterable[int]:
    while bits:
        yield (rank := bits.bit_length() - 1)
        bits ^= 1 << rank
