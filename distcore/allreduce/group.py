"""A set of participants and the transports that connect them."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import attrs

from distcore.tensors import Tensor, TensorOps


class Group(ABC):
    """Collectives among fixed members, over one transport, for every dtype and for non-empty tensors.

    Inputs are left alone unless `overwrite` is set, and then a result may or may not be its input.
    """

    @abstractmethod
    def all_reduce(self, tensors: Sequence[Tensor], op: str, *, overwrite: bool = False) -> list[Tensor]:
        """Combine tensors of one dtype. `op` is sum (not of bools), mean (of floats), min or max."""

    @abstractmethod
    def broadcast(self, tensors: Sequence[Tensor], root: int, *, overwrite: bool = False) -> list[Tensor]:
        """Return member `root`'s tensors, which have one dtype."""

    @abstractmethod
    def all_gather(self, tensor: Tensor) -> Tensor:
        """Stack the members' tensors along a new first dimension."""

    @abstractmethod
    def reduce_scatter(self, stacked: Tensor, op: str) -> Tensor:
        """Give member i the combination of every member's `stacked[i]`."""

    @abstractmethod
    def all_to_all(self, stacked: Tensor) -> Tensor:
        """Give member i every member's `stacked[i]`, stacked in member order."""

    @abstractmethod
    def permute(self, tensor: Tensor, pairs: Sequence[tuple[int, int]]) -> Tensor:
        """Send along each (source, destination) pair. A member that is no destination gets zeros."""

    @abstractmethod
    def barrier(self) -> None:
        """Return once every member has called this."""


@attrs.frozen(eq=False)
class Peers:
    """Those with whom this participant runs a collective, and the ways to reach them."""

    ops: TensorOps
    size: int
    index: Any
    """This participant's place among them: an int, or a scalar tensor in traced per-device code."""
    native: Group
    """Over the framework's own engine."""
    shared: Group | None = None
    """Over shared memory, if all of them are processes that have it in common."""
    uniform: bool = False
    """Whether all their tensors have one shape, as in per-device code. Uneven parts then stay padded."""

    def fastest(self, tensors: Sequence[Tensor]) -> Group:
        """Return shared memory if it can carry these tensors, and otherwise the engine."""
        if self.shared is not None and all(map(self.ops.on_cpu, tensors)):
            return self.shared
        return self.native
