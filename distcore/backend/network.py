"""The registry of a job's process groups."""

import contextlib
import enum
import functools
import threading
from collections.abc import Callable, Sequence
from typing import TypeAlias

from distcore import activity
from distcore.allreduce import Engine, Group, Peers
from distcore.allreduce.bundles import bundled
from distcore.allreduce.transports import Auto, Native
from distcore.backend.drift import LastSteps
from distcore.cluster import Device
from distcore.comm.checked import CheckedGroup
from distcore.comm.engine import EngineGroup
from distcore.comm.group import SoloGroup
from distcore.comm.reordered import ReorderedGroup
from distcore.comm.shm import Channel, SharedMemory
from distcore.comm.shm.group import SharedMemoryGroup
from distcore.comm.topology import Groups, Topology
from distcore.control.checks import INNER, Call, CollectiveChecker, RankChecks
from distcore.control.checks.description import describe
from distcore.errors import ArgumentError
from distcore.sharding import Mesh
from distcore.tensors import TensorOps

Partition: TypeAlias = tuple[tuple[int, ...], ...]
"""Disjoint sets of ranks, each of which runs its own collectives."""

_KEPT_PARTITIONS = 256


class Lane(enum.IntEnum):
    """An ordered queue of collectives, like a CUDA stream. Lanes run independently of each other."""

    CALLER = 0
    """Those that the program calls and waits for."""
    BACKGROUND = 1
    """Those that run beside a backward pass or in compiled code, such as gradient reductions."""
    ASYNC = 2
    """Those that the program starts, and waits for later."""

    def awaited(self) -> contextlib.AbstractContextManager[None]:
        """Return a scope in which the program only waits for another thread's work on this lane."""
        return activity.awaiting(self)


_FIRST_USE = {Lane.BACKGROUND: "the first gradient reduction", Lane.ASYNC: "the first started reduction"}


class Network:
    """Creates and caches each process group, on the framework's engine and on shared memory."""

    def __init__(
        self,
        ops: TensorOps,
        engine: Callable[[Partition, Lane], Engine],
        memory: SharedMemory,
        devices: Sequence[Device],
        rank: int,
        checks: RankChecks | None,
    ) -> None:
        self.ops = ops
        self.devices = tuple(devices)
        self.local_devices = tuple(device for device in devices if device.rank == rank)
        self.topology = Topology.of(devices)
        self.rank = rank
        self.world_size = devices[-1].rank + 1
        self._engine = engine
        self._memory = memory
        self._everyone = (tuple(range(self.world_size)),)
        self._peers: dict[tuple[Partition, Lane], Peers] = {}
        self._engines: dict[tuple[Partition, Lane], Group] = {}
        self._locks = {lane: threading.Lock() for lane in Lane}
        self._partition = functools.lru_cache(_KEPT_PARTITIONS)(self._find_partition)
        self.checks = checks
        """The collective checks, if the job has several ranks."""
        self.last_steps = LastSteps(ops, rank)
        """Where steps note their replicas, for the comparison after the last one."""

    def checker(
        self, ranks: Sequence[int] | None = None, lane: Lane = Lane.CALLER
    ) -> CollectiveChecker | None:
        """Return the checker of a group, by default all ranks, if it has this rank and at least one more."""
        ranks = self._everyone[0] if ranks is None else ranks
        if self.checks is None or len(ranks) == 1 or self.rank not in ranks:
            return None
        return self.checks.checker(ranks, lane)

    def channel(self) -> Channel | None:
        """Return the kernel's collectives among all ranks on the caller's lane, if they share memory."""
        return self._memory.channel(self._everyone[0], Lane.CALLER)

    def checker_along(
        self, mesh: Mesh, axes: tuple[str, ...], lane: Lane = Lane.CALLER
    ) -> CollectiveChecker | None:
        """Return the checker of `along`, without communicating."""
        return self.checker(self._own_part(self._partition(mesh, axes)), lane)

    def checker_of(self, mesh: Mesh) -> CollectiveChecker | None:
        """Return the checker of the processes that have a device in a mesh."""
        each = len(self.local_devices)
        ranks = {device // each for device in mesh.device_ids}
        return self.checker(sorted(ranks)) if max(ranks) < self.world_size else None

    def world(self, lane: Lane = Lane.CALLER) -> Peers:
        """Return all processes. The first call for a lane is collective."""
        return self.peers(self._everyone, lane)

    def all_devices(self, lane: Lane = Lane.CALLER) -> Peers:
        """Return all devices. If this process has several, its tensors are `Bundle`s."""
        processes = self.world(lane)
        if len(self.local_devices) == 1:
            return processes
        return bundled(processes, self.topology, Native().all_reduce, Auto().all_reduce)

    def along(self, mesh: Mesh, axes: str | Sequence[str], lane: Lane = Lane.CALLER) -> Peers:
        """Return the processes whose devices differ from this one's only along some axes of a mesh."""
        return self.peers(self._partition(mesh, mesh.names_of(axes)), lane)

    def peers(self, partition: Partition, lane: Lane = Lane.CALLER) -> Peers:
        """Return this rank's part of a partition. The first call for each is collective."""
        key = partition, lane
        if key not in self._peers:
            self._announce(partition, lane)
            with self._locks[lane]:
                if key not in self._peers:
                    self._peers[key] = self._connect(partition, lane)
        return self._peers[key]

    def _find_partition(self, mesh: Mesh, axes: tuple[str, ...]) -> Partition:
        groups = mesh.groups(axes)
        parts = dict.fromkeys(tuple(dict.fromkeys(self.devices[i].rank for i in group)) for group in groups)
        ranks = [rank for part in parts for rank in part]
        if len(ranks) != len(set(ranks)) or len({len(part) for part in parts}) > 1:
            raise ArgumentError(
                f"The groups along {', '.join(map(repr, axes))} of {mesh} cut through processes, and this "
                "collective takes one value per process. Use another axis, or one device per process."
            )
        if self.rank not in ranks:
            raise ArgumentError(
                f"Rank {self.rank} has no device in {mesh}. Call this only on the mesh's ranks."
            )
        return tuple(parts)

    def _announce(self, partition: Partition, lane: Lane) -> None:
        """Compare calls before connecting, since a framework's wait for its peers cannot be interrupted."""
        if self.checks is None or self.ops.is_tracing():
            return
        if call := self.checks.lanes.current.call:
            call.settle()
        elif lane is not Lane.CALLER and (checker := self.checker(self._own_part(partition))):
            checker.check(describe(_FIRST_USE[lane], (("groups", partition),)))

    def _own_part(self, partition: Partition) -> tuple[int, ...]:
        return next(part for part in partition if self.rank in part)

    def _connect(self, partition: Partition, lane: Lane) -> Peers:
        ranks = self._own_part(partition)
        size, index = len(ranks), ranks.index(self.rank)
        if (checker := self.checker(ranks, lane)) is None:
            return Peers(self.ops, size, index, SoloGroup(self.ops))
        ascending = tuple(sorted(tuple(sorted(part)) for part in partition))
        if (ascending, lane) not in self._engines:
            self._engines[ascending, lane] = EngineGroup(self.ops, self._engine(ascending, lane), size)
        engine = self._engines[ascending, lane]
        if list(ranks) != sorted(ranks):
            engine = ReorderedGroup(self.ops, engine, [sorted(ranks).index(rank) for rank in ranks])
        native, shared = CheckedGroup(engine, checker, shared=False), None
        if (channel := self._memory.channel(ranks, lane)) is not None:
            shared = CheckedGroup(SharedMemoryGroup(checker, channel, size, index), checker, shared=True)
        topology = Topology.of(self.devices[rank * len(self.local_devices)] for rank in ranks)

        def split(groups: Groups) -> Peers:
            mine = next(group for group in groups if index in group)
            return self.peers((tuple(ranks[member] for member in mine),), lane)

        partly = self._memory.reason is None and 1 < len(topology.by_host) < size
        return Peers(
            self.ops,
            size,
            index,
            native,
            shared,
            topology=topology,
            split=split,
            partly_shared=partly,
            checker=checker,
        )

    def call(self, name: str, ranks: Sequence[int]) -> Call:
        """Do what `Peers.call` does for some ranks, without connecting them."""
        checker = self.checker(ranks)
        return INNER if checker is None else checker.call(name)
