"""Packing a batch of dense tensors, compressing it, and reducing it with an algorithm."""

import operator
from collections.abc import Sequence

import attrs

from distcore.allreduce.layout import Kind, PackLayout
from distcore.allreduce.reduction import Reduction
from distcore.comm.group import Peers
from distcore.tensors import Tensor, TensorOps


@attrs.frozen
class Packed:
    """A batch that is packed and ready to be reduced."""

    joined: list[Tensor]
    pieces: list[Tensor]
    may_overwrite: bool


class Pipeline:
    """The plan for batches of one kind, with the buffers and the state that pass from each to the next."""

    def __init__(
        self, reduction: Reduction, kinds: Sequence[Kind], num_splits: int, max_bytes: int, max_group: int
    ) -> None:
        self.reduction = attrs.evolve(reduction, memory={})
        self._split = PackLayout.split(kinds, num_splits)
        self._small = PackLayout.aggregate(self._split.travelling, max_bytes, max_group)
        self._all_compacted = all(reduction.compresses(dtype) for _, dtype in kinds)
        self._spares: list[list[Tensor]] = []

    def pack(self, ops: TensorOps, tensors: Sequence[Tensor], *, overwrite: bool, snapshot: bool) -> Packed:
        """Pack a batch. A `snapshot` shares no memory with it, and so may travel while it changes."""
        split, small = self._split, self._small
        spares = self._spares.pop() if self._spares else []
        joined = split.join(ops, tensors, spares[: len(split.packs)])
        pieces = split.cut(ops, joined, tensors)
        joined += small.join(ops, pieces, spares[len(split.packs) :])
        pieces = small.cut(ops, joined[len(split.packs) :], pieces)
        borrowed = len(small.loose) if split.loose else 0
        if snapshot and borrowed:
            pieces[-borrowed:] = map(ops.copy, pieces[-borrowed:])
        return Packed(joined, pieces, overwrite or snapshot or not borrowed)

    def reduce(self, peers: Peers, packed: Packed, delay: bool = False) -> list[Tensor]:
        """Return the reduced batch or, with `delay`, the one before it."""
        ops, keys = peers.ops, range(len(packed.pieces))
        pieces = self.reduction.delayed(ops, packed.pieces, keys) if delay else packed.pieces
        sums = self.reduction(peers, pieces, overwrite=packed.may_overwrite, keys=keys)
        in_place = not self._small.packs and all(map(operator.is_, sums, packed.pieces))
        return self._split.restore(ops, self._small.restore(ops, sums), packed.joined if in_place else ())

    def recycle(self, ops: TensorOps, packed: Packed, copied: bool) -> None:
        """Keep a reduced batch's buffers for the next, unless they are its results and were not `copied`."""
        if packed.joined and (copied or self._all_compacted) and ops.writable_range(packed.joined[0]):
            self._spares.append(packed.joined)
