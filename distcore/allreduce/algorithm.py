"""The ways to carry out an all-reduce."""

import functools
import itertools
from abc import ABC, abstractmethod
from collections.abc import Sequence

from distcore.allreduce.interpreter import Program
from distcore.allreduce.schedule import Collective, Schedule
from distcore.comm.group import Peers
from distcore.comm.packing import map_fused
from distcore.comm.topology import Topology
from distcore.tensors import Tensor


class AllReduceAlgorithm(ABC):
    """A way to combine the peers' tensors so that all end with the same bits.

    This is one of the five core interfaces. Each algorithm is written once, in the core. A backend runs all
    of them by implementing `Engine`.
    """

    @abstractmethod
    def all_reduce(
        self, peers: Peers, tensors: Sequence[Tensor], op: str, *, overwrite: bool = False
    ) -> list[Tensor]:
        """Do what `Group.all_reduce` does. Small tensors may travel together."""

    def all_reduce_packed(
        self, peers: Peers, tensors: Sequence[Tensor], op: str, *, overwrite: bool = False
    ) -> list[Tensor]:
        """Do the same for tensors that the caller has already bucketed, without joining any."""
        return self.all_reduce(peers, tensors, op, overwrite=overwrite)

    def check(self, topology: Topology) -> None:  # noqa: B027
        """Raise an `ArgumentError` if this algorithm cannot run on these devices."""

    def needs_engine(self, topology: Topology) -> bool:
        """Whether it may call the framework's engine even where all peers share memory."""
        return True


class ScheduledAlgorithm(AllReduceAlgorithm):
    """An algorithm given as a `Schedule` of transfers. It must be hashable, as schedules are cached."""

    @abstractmethod
    def schedule(self, topology: Topology, turn: int = 0) -> Schedule:
        """Return the schedule for tensor number `turn` of a call, or raise an `ArgumentError`."""

    def turns(self, topology: Topology) -> int:
        """Return after how many tensors the schedules repeat."""
        return 1

    def check(self, topology: Topology) -> None:
        _program(self, topology, 0)

    def needs_engine(self, topology: Topology) -> bool:
        return _has_native_step(self, topology)

    def all_reduce(
        self, peers: Peers, tensors: Sequence[Tensor], op: str, *, overwrite: bool = False
    ) -> list[Tensor]:
        turn = itertools.count()
        return map_fused(peers.ops, lambda tensor, _: self._run(peers, tensor, op, next(turn)), tensors)

    def all_reduce_packed(
        self, peers: Peers, tensors: Sequence[Tensor], op: str, *, overwrite: bool = False
    ) -> list[Tensor]:
        return [self._run(peers, tensor, op, turn) for turn, tensor in enumerate(tensors)]

    def _run(self, peers: Peers, tensor: Tensor, op: str, turn: int) -> Tensor:
        if peers.size == 1:
            return peers.ops.copy(tensor)
        return _program(self, peers.topology, turn % self.turns(peers.topology)).run(peers, tensor, op)


@functools.lru_cache(maxsize=1024)
def _program(algorithm: ScheduledAlgorithm, topology: Topology, turn: int) -> Program:
    return Program(algorithm.schedule(topology, turn), topology)


@functools.lru_cache(maxsize=1024)
def _has_native_step(algorithm: ScheduledAlgorithm, topology: Topology) -> bool:
    schedules = (algorithm.schedule(topology, turn) for turn in range(algorithm.turns(topology)))
    return any(isinstance(step, Collective) and not step.shared for each in schedules for step in each.steps)
