"""The ways to carry out an all-reduce."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import attrs

from distcore.allreduce.group import Group, Peers
from distcore.errors import ArgumentError, offer
from distcore.tensors import Tensor


class AllReduceAlgorithm(ABC):
    """A way to combine the peers' tensors so that all end with the same bits."""

    @abstractmethod
    def all_reduce(
        self, peers: Peers, tensors: Sequence[Tensor], op: str, *, overwrite: bool = False
    ) -> list[Tensor]:
        """Do what `Group.all_reduce` does."""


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
class Auto(Transport):
    """Shared memory for CPU tensors among processes of one host, and otherwise the framework's engine."""

    def group(self, peers: Peers, tensors: Sequence[Tensor]) -> Group:
        return peers.fastest(tensors)


@attrs.frozen
class Native(Transport):
    """The framework's own engine."""

    def group(self, peers: Peers, tensors: Sequence[Tensor]) -> Group:
        return peers.native


_TRANSPORTS: dict[str, Transport] = {"auto": Auto(), "native": Native()}


def find_transport(name: str) -> Transport:
    """Return the transport of that name."""
    if isinstance(name, str) and name in _TRANSPORTS:
        return _TRANSPORTS[name]
    raise ArgumentError(f"Unknown algorithm {name!r}. {offer(name, _TRANSPORTS)}")


def find_algorithm(algorithm: str | AllReduceAlgorithm) -> AllReduceAlgorithm:
    """Return the algorithm that a user's `algorithm=` stands for."""
    return algorithm if isinstance(algorithm, AllReduceAlgorithm) else find_transport(algorithm)
