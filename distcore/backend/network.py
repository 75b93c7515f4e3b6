"""The groups of processes in a job."""

import enum
import threading
from collections.abc import Callable, Sequence
from typing import TypeAlias

from distcore.allreduce import Engine, Group, Peers
from distcore.allreduce.bundles import bundled
from distcore.allreduce.engine import EngineGroup
from distcore.allreduce.reordered import ReorderedGroup
from distcore.allreduce.shm import SharedMemory
from distcore.allreduce.shm.group import SharedMemoryGroup
from distcore.allreduce.solo import SoloGroup
from distcore.allreduce.topology import Groups, Topology
from distcore.allreduce.transports import Auto, Native
from distcore.cluster import Device
from distcore.errors import ArgumentError
from distcore.sharding import Mesh
from distcore.tensors import TensorOps

Partition: TypeAlias = tuple[tuple[int, ...], ...]
"""Disjoint sets of ranks, each of which runs its own collectives."""


class Lane(enum.IntEnum):
    """Collectives keep their order within a lane. The lanes run independently of each other."""

    CALLER = 0
    """Those that the program calls and waits for."""
    BACKGROUND = 1
    """Those that run beside a backward pass or in compiled code, such as gradient reductions."""
    ASYNC = 2
    """Those that the program starts, and waits for later."""


class Network:
    """Makes each group of processes once, on the framework's engine and on shared memory."""

    def __init__(
        self,
        ops: TensorOps,
        engine: Callable[[Partition, Lane], Engine],
        memory: SharedMemory,
        devices: Sequence[Device],
        rank: int,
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
        self._locks = {lane: threading.Lock() for lane in Lane}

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
        groups = mesh.groups(axes)
        parts = dict.fromkeys(tuple(dict.fromkeys(self.devices[i].rank for i in group)) for group in groups)
        ranks = [rank for part in parts for rank in part]
        if len(ranks) != len(set(ranks)) or len({len(part) for part in parts}) > 1:
            raise ArgumentError(
                f"The groups along {axes!r} of {mesh} cut through processes, and this collective takes one "
                "value per process. Use another axis, or one device per process."
            )
        if self.rank not in ranks:
            raise ArgumentError(
                f"Rank {self.rank} has no device in {mesh}. Call this only on the mesh's ranks."
            )
        return self.peers(tuple(parts), lane)

    def peers(self, partition: Partition, lane: Lane = Lane.CALLER) -> Peers:
        """Return this rank's part of a partition. The first call for each is collective."""
        key = partition, lane
        if key not in self._peers:
            with self._locks[lane]:
                if key not in self._peers:
                    self._peers[key] = self._connect(partition, lane)
        return self._peers[key]

    def _connect(self, partition: Partition, lane: Lane) -> Peers:
        ranks = next(part for part in partition if self.rank in part)
        size, index = len(ranks), ranks.index(self.rank)
        if size == 1:
            return Peers(self.ops, size, index, SoloGroup(self.ops))
        ascending = tuple(sorted(tuple(sorted(part)) for part in partition))
        native: Group
        if ascending == partition:
            native = EngineGroup(self.ops, self._engine(partition, lane), size)
        else:
            if (ascending, lane) not in self._peers:
                self._peers[ascending, lane] = self._connect(ascending, lane)
            native = self._peers[ascending, lane].native
            if list(ranks) != sorted(ranks):
                native = ReorderedGroup(self.ops, native, [sorted(ranks).index(rank) for rank in ranks])
        channel = self._memory.channel(ranks, lane)
        shared = None if channel is None else SharedMemoryGroup(self.ops, channel, size, index)
        topology = Topology.of(self.devices[rank * len(self.local_devices)] for rank in ranks)

        def split(groups: Groups) -> Peers:
            mine = next(group for group in groups if index in group)
            return self.peers((tuple(ranks[member] for member in mine),), lane)

        partly = self._memory.reason is None and 1 < len(topology.by_host) < size
        return Peers(
            self.ops, size, index, native, shared, topology=topology, split=split, partly_shared=partly
        )
