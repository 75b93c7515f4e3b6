"""The algorithms that choose between shared memory and the framework's engine."""

from abc import abstractmethod
from collections.abc import Sequence

import attrs

from distcore.allreduce.algorithm import AllReduceAlgorithm, ScheduledAlgorithm
from distcore.allreduce.schedule import Collective, Schedule
from distcore.comm.group import Group, Peers
from distcore.comm.topology import Topology
from distcore.errors import ArgumentError, offer
from distcore.tensors import Tensor


class Transport(AllReduceAlgorithm):
    """An algorithm that only chooses a group, and so serves the other collectives too."""

    @abstractmethod
    def group(self, peers: Peers, tensors: Sequence[Tensor]) -> Group:
        """Return the group that carries these tensors."""

    def all_reduce(
        self, peers: Peers, tensors: Sequence[Tensor], op: str, *, overwrite: bool = False
    ) -> list[Tensor]:
        return self.group(peers, tensors).all_reduce(tensors, op, overwrite=overwrite)


@attrs.frozen
class Native(Transport):
    """The framework's own engine."""

    def group(self, peers: Peers, tensors: Sequence[Tensor]) -> Group:
        return peers.native


@attrs.frozen
class SharedThenNative(ScheduledAlgorithm):
    """Shared memory within each host, and the framework's engine between hosts.

    On equal hosts each device carries its share of the tensor across, so all work at once (Cho et al.,
    "BlueConnect", 2019). Otherwise each host's first device carries it all.
    """

    def schedule(self, topology: Topology, turn: int = 0) -> Schedule:
        hosts = topology.by_host
        each = len(hosts[0])
        if len(hosts) == 1 or len(hosts) == topology.size:
            everyone = Collective("all_reduce", [range(topology.size)], shared=len(hosts) == 1)
            return Schedule(topology.size, 1, [everyone])
        if all(len(host) == each for host in hosts):
            steps = [
                Collective("reduce_scatter", hosts, width=each, shared=True),
                Collective("all_reduce", zip(*hosts, strict=True), range(each)),
                Collective("all_gather", hosts, width=each, shared=True),
            ]
            return Schedule(topology.size, each, steps)
        steps = [
            Collective("all_reduce", hosts, shared=True),
            Collective("all_reduce", [[host[0] for host in hosts]]),
            Collective("broadcast", hosts, shared=True),
        ]
        return Schedule(topology.size, 1, steps)


@attrs.frozen
class Auto(Transport):
    """Shared memory for CPU tensors among the processes of a host, and otherwise the framework's engine."""

    def group(self, peers: Peers, tensors: Sequence[Tensor]) -> Group:
        return peers.fastest(tensors)

    def needs_engine(self, topology: Topology) -> bool:
        return False

    def all_reduce(
        self, peers: Peers, tensors: Sequence[Tensor], op: str, *, overwrite: bool = False
    ) -> list[Tensor]:
        if peers.partly_shared and all(map(peers.ops.on_cpu, tensors)):
            return SharedThenNative().all_reduce(peers, tensors, op)
        return super().all_reduce(peers, tensors, op, overwrite=overwrite)


_TRANSPORTS: dict[str, Transport] = {"auto": Auto(), "native": Native()}


def find_transport(name: str) -> Transport:
    """Return the transport of that name."""
    if isinstance(name, str) and name in _TRANSPORTS:
        return _TRANSPORTS[name]
    raise ArgumentError(f"Unknown algorithm {name!r}. {offer(name, _TRANSPORTS)}")
