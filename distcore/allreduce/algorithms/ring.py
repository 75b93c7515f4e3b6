"""Passing partial sums round one ring or several."""

from collections.abc import Sequence

import attrs
import numpy as np

from distcore.allreduce.algorithms.common import BuiltIn, as_devices, as_shards, check_shards, starting_at
from distcore.allreduce.schedule import Round, Schedule
from distcore.comm.topology import Topology
from distcore.errors import ArgumentError

MAX_ROUNDS = 1 << 17


def as_order(indices: Sequence[int]) -> tuple[int, ...]:
    """Convert an order of each worker's devices."""
    order = as_devices(indices)
    if sorted(order) != list(range(len(order))):
        raise ArgumentError(
            f"gpu_indices is {order!r:.200}. Give each of the numbers from 0 to {len(order) - 1} once."
        )
    return order


@attrs.frozen
class Ring(BuiltIn):
    """A reduce-scatter and an all-gather round each of `shards` rings (Patarasuk and Yuan, JPDC 2009).

    With k rings, each device sends 2k(n - 1) messages of S/kn bytes, the fewest bytes possible.
    """

    shards: int = attrs.field(default=1, converter=as_shards)
    gpu_indices: tuple[int, ...] | None = attrs.field(
        default=None, converter=attrs.converters.optional(as_order)
    )
    """The order in which a ring visits each worker's devices. Any that it leaves out come last."""

    def _write(self, topology: Topology, turn: int) -> Schedule:
        check_shards(self.shards, topology)
        order, workers = self.gpu_indices or (), topology.workers
        if len(order) > (most := max(map(len, workers))):
            raise ArgumentError(
                f"gpu_indices lists {len(order)} devices, but no worker has more than {most}. "
                f"List at most {most}."
            )
        paths = [[*(each[i] for i in order if i < len(each)), *each[len(order) :]] for each in workers]
        # Each ring enters a worker at another device, so that they load different links.
        rings = [
            [device for path in paths for device in starting_at(path, ring * (len(path) // self.shards))]
            for ring in range(self.shards)
        ]
        return Schedule(topology.size, topology.size * self.shards, ring_rounds(rings))


def ring_rounds(rings: Sequence[Sequence[int]]) -> list[Round]:
    """Return an all-reduce round k rings of n devices. Segment s of ring j is chunk s * k + j."""
    size, count = len(rings[0]), len(rings)
    if (rounds := 2 * (size - 1) * count) > MAX_ROUNDS:
        raise ArgumentError(
            f"{count} rings of {size} devices take {rounds} rounds, and the limit is {MAX_ROUNDS}. "
            "Use fewer shards."
        )
    receivers = np.array(rings, np.int32)
    senders = np.roll(receivers, 1, axis=1)
    # Twice round, so that each step's chunks are a view and the schedule stays small.
    chunks = (np.arange(2 * size) % size * count + np.arange(count)[:, None]).astype(np.int32)
    firsts = [(True, size - 2 - step) for step in range(size - 1)]
    firsts += [(False, size - 1 - step) for step in range(size - 1)]
    return [
        Round(senders[ring], receivers[ring], chunks[ring, first : first + size], add=add)
        for add, first in firsts
        for ring in range(count)
    ]
