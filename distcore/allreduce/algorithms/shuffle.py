"""Summing each piece of a tensor in a different place."""

import itertools
from collections import Counter
from collections.abc import Sequence

import attrs
import numpy as np

from distcore.allreduce.algorithms.common import BuiltIn, as_shards, check_shards
from distcore.allreduce.schedule import Round, Schedule
from distcore.comm.packing import group_indices
from distcore.comm.topology import Topology


@attrs.frozen
class Shuffle(BuiltIn):
    """Each of `shards` pieces goes to a gather device, which returns its sum: a sharded parameter server.

    With k shards, a gather device handles 2(n - 1) messages of S/k bytes. Successive tensors use different
    gather devices.
    """

    shards: int = attrs.field(default=1, converter=as_shards)
    on_cpu: bool = attrs.field(default=False, kw_only=True)
    """Whether the CPUs of the processes gather, and not the devices. None takes more than one shard."""

    def turns(self, topology: Topology) -> int:
        return -(-len(self._candidates(topology)) // self.shards)

    def _candidates(self, topology: Topology) -> list[int]:
        """Return those that may gather: the first of each worker, then the second of each, and so on."""
        if self.on_cpu:
            return [process[0] for process in topology.by_process]
        return [
            device for row in itertools.zip_longest(*topology.workers) for device in row if device is not None
        ]

    def _write(self, topology: Topology, turn: int) -> Schedule:
        check_shards(self.shards, topology)
        candidates, turns = self._candidates(topology), self.turns(topology)
        pieces = min(self.shards, len(candidates))
        gatherers = [candidates[(turn % turns + piece * turns) % len(candidates)] for piece in range(pieces)]
        return Schedule(topology.size, pieces, shuffle_rounds(range(topology.size), gatherers, self.on_cpu))


def shuffle_rounds(members: Sequence[int], gatherers: Sequence[int], on_cpu: bool) -> list[Round]:
    """Return an all-reduce among the members in which the one at place `gatherers[j]` sums chunk j."""
    # A device receives one message a round, so its second chunk has to wait for a second pass.
    taken: Counter[int] = Counter()
    passes = []
    for place in gatherers:
        passes.append(taken[place])
        taken[place] += 1
    devices, places = np.array(members, np.int32), np.array(gatherers)
    inward, outward = [], []
    for listed in group_indices(passes).values():
        chunks = np.array(listed, np.int32)
        hubs = devices[places[chunks]]
        for shift in range(1, len(devices)):
            spokes = devices[(places[chunks] + shift) % len(devices)]
            inward.append(Round(spokes, hubs, chunks, add=True, on_cpu=on_cpu))
            outward.append(Round(hubs, spokes, chunks, add=False, on_cpu=on_cpu))
    return inward + outward
