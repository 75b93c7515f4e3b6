"""One algorithm within each worker and another between workers."""

from collections.abc import Sequence

import attrs

from distcore.allreduce.algorithms.common import (
    BuiltIn,
    as_groups,
    as_shards,
    check_shards,
    lower_level,
    star,
    through_first,
)
from distcore.allreduce.algorithms.halving import halving_rounds
from distcore.allreduce.algorithms.ring import ring_rounds
from distcore.allreduce.algorithms.shuffle import shuffle_rounds
from distcore.allreduce.schedule import Collective, Round, Schedule, Step
from distcore.comm.topology import Groups, Topology
from distcore.errors import ArgumentError, offer

COMBINATIONS = ("nccl/xring", "nccl/rechd", "nccl/pscpu", "pscpu/pscpu")


@attrs.frozen
class TwoLevel(BuiltIn):
    """Each worker sums its devices, the workers' first devices all-reduce, and broadcast the result.

    Only one device of each worker sends to other workers (Goyal et al., arXiv:1706.02677).
    """

    combination: str
    """The algorithm within a worker, a slash, and the one between workers, as in a spec string."""
    shards: int = attrs.field(default=1, converter=as_shards)
    """The number of rings in nccl/xring. The others divide the tensor by the number of workers, if at all."""
    groups: Groups | None = attrs.field(
        default=None, converter=attrs.converters.optional(as_groups), kw_only=True
    )
    """The devices of each worker, in place of the topology's."""

    def __attrs_post_init__(self) -> None:
        if self.combination not in COMBINATIONS:
            raise ArgumentError(
                f"Unknown combination {self.combination!r:.100}. {offer(self.combination, COMBINATIONS)}"
            )

    def _write(self, topology: Topology, turn: int) -> Schedule:
        if self.combination != "nccl/rechd":
            check_shards(self.shards, topology)
        workers = lower_level(self.groups, topology)
        leaders = [worker[0] for worker in workers]
        if self.combination == "pscpu/pscpu":
            inward, outward = (star(workers, add=add, on_cpu=True) for add in (True, False))
            return Schedule(topology.size, 1, inward + through_first(leaders, on_cpu=True) + outward)
        if len(workers) == 1:
            return Schedule(topology.size, 1, [Collective("all_reduce", workers)])
        chunks, between = self._between(leaders)
        steps: list[Step] = [*between]
        if crowded := [worker for worker in workers if len(worker) > 1]:
            steps.insert(0, Collective("all_reduce", crowded, width=chunks))
            steps.append(Collective("broadcast", crowded, width=chunks))
        return Schedule(topology.size, chunks, steps)

    def _between(self, leaders: Sequence[int]) -> tuple[int, list[Round]]:
        if self.combination == "nccl/xring":
            return len(leaders) * self.shards, ring_rounds([leaders] * self.shards)
        if self.combination == "nccl/rechd":
            return halving_rounds(leaders)
        return len(leaders), shuffle_rounds(leaders, range(len(leaders)), on_cpu=True)
