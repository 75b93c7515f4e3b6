"""A different algorithm for each range of sizes."""

import bisect
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import attrs

from distcore.allreduce.algorithm import AllReduceAlgorithm
from distcore.comm.group import Peers
from distcore.comm.packing import group_indices
from distcore.comm.topology import Topology
from distcore.errors import ArgumentError
from distcore.tensors import Tensor
from distcore.tensors.shapes import static_size


@attrs.frozen
class BySize(AllReduceAlgorithm):
    """A tensor of at most `limits[i]` elements takes `algorithms[i]`; the last algorithm takes the rest."""

    algorithms: tuple[AllReduceAlgorithm, ...] = attrs.field(converter=tuple[Any, ...])
    limits: tuple[int, ...] = attrs.field(converter=tuple[Any, ...])

    def __attrs_post_init__(self) -> None:
        rising = all(low < high for low, high in itertools.pairwise((-1, *self.limits)))
        if not rising or len(self.algorithms) != len(self.limits) + 1:
            raise ArgumentError(
                f"There are {len(self.algorithms)} algorithms and the limits {self.limits}. "
                "Give rising limits, one for each algorithm but the last."
            )

    def range_of(self, elements: int | None) -> int:
        """Return the number of the range for a size. One that tracing leaves unknown takes the last."""
        return len(self.limits) if elements is None else bisect.bisect_left(self.limits, elements)

    def check(self, topology: Topology) -> None:
        for algorithm in self.algorithms:
            algorithm.check(topology)

    def needs_engine(self, topology: Topology) -> bool:
        return any(algorithm.needs_engine(topology) for algorithm in self.algorithms)

    def all_reduce(
        self, peers: Peers, tensors: Sequence[Tensor], op: str, *, overwrite: bool = False
    ) -> list[Tensor]:
        return self._each(peers, tensors, lambda a, some: a.all_reduce(peers, some, op, overwrite=overwrite))

    def all_reduce_packed(
        self, peers: Peers, tensors: Sequence[Tensor], op: str, *, overwrite: bool = False
    ) -> list[Tensor]:
        return self._each(
            peers, tensors, lambda a, some: a.all_reduce_packed(peers, some, op, overwrite=overwrite)
        )

    def _each(
        self,
        peers: Peers,
        tensors: Sequence[Tensor],
        reduce: Callable[[AllReduceAlgorithm, list[Tensor]], list[Tensor]],
    ) -> list[Tensor]:
        results = list(tensors)
        ranges = group_indices(self.range_of(static_size(peers.ops, tensor)) for tensor in tensors)
        for number, indices in ranges.items():
            reduced = reduce(self.algorithms[number], [tensors[i] for i in indices])
            for i, tensor in zip(indices, reduced, strict=True):
                results[i] = tensor
        return results
