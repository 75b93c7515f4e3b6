"""Bucketing: joining a batch of dense tensors and cutting it into pieces, and reducing those."""

import math
import operator
from collections.abc import Sequence

import attrs

from distcore.allreduce.reduction import Reduction
from distcore.comm.group import Peers
from distcore.comm.packing import group_indices
from distcore.tensors import Tensor, TensorOps
from distcore.tensors.dtypes import ITEM_SIZES

Kind = tuple[tuple[int, ...], str]
"""A tensor's shape and dtype."""


@attrs.frozen
class Pack:
    """Tensors of one dtype that are flattened, joined, and cut into pieces of these sizes."""

    positions: tuple[int, ...]
    pieces: tuple[int, ...]


@attrs.frozen
class PackLayout:
    """How a batch is packed. The pieces of all packs are sent first, and then the unpacked tensors."""

    kinds: tuple[Kind, ...]
    packs: tuple[Pack, ...]
    loose: tuple[int, ...] = attrs.field(init=False)

    @loose.default
    def _unpacked(self) -> tuple[int, ...]:
        packed = {position for pack in self.packs for position in pack.positions}
        return tuple(position for position in range(len(self.kinds)) if position not in packed)

    @classmethod
    def split(cls, kinds: Sequence[Kind], num_splits: int) -> "PackLayout":
        """Join all tensors of each dtype and cut them into equal pieces, the last taking the remainder."""
        packs = []
        for positions in group_indices(dtype for _, dtype in kinds).values() if num_splits else ():
            piece, remainder = divmod(_elements(kinds, positions), num_splits)
            packs.append(Pack(tuple(positions), (*[piece] * (num_splits - 1), piece + remainder)))
        return cls(tuple(kinds), tuple(packs))

    @classmethod
    def aggregate(cls, kinds: Sequence[Kind], max_bytes: int, max_group: int) -> "PackLayout":
        """Join adjacent float32 tensors of at most `max_bytes`, up to `max_group` at a time."""
        runs: list[list[int]] = []
        for position, (shape, dtype) in enumerate(kinds if max_bytes and max_group else ()):
            if dtype == "float32" and math.prod(shape) * ITEM_SIZES[dtype] <= max_bytes:
                if not runs or runs[-1][-1] != position - 1 or len(runs[-1]) == max_group:
                    runs.append([])
                runs[-1].append(position)
        packs = (Pack(tuple(run), (_elements(kinds, run),)) for run in runs if len(run) > 1)
        return cls(tuple(kinds), tuple(packs))

    @property
    def travelling(self) -> list[Kind]:
        """The shape and dtype of each tensor that `cut` gives."""
        pieces = [((size,), self.kinds[pack.positions[0]][1]) for pack in self.packs for size in pack.pieces]
        return [*pieces, *(self.kinds[position] for position in self.loose)]

    def join(self, ops: TensorOps, tensors: Sequence[Tensor], spares: Sequence[Tensor] = ()) -> list[Tensor]:
        """Return each pack as one new vector, in the memory of `spares` from an earlier call if given."""
        vectors = [[ops.reshape(tensors[position], (-1,)) for position in p.positions] for p in self.packs]
        return list(map(ops.concat_into, vectors, spares) if spares else map(ops.concat, vectors))

    def cut(self, ops: TensorOps, joined: Sequence[Tensor], tensors: Sequence[Tensor]) -> list[Tensor]:
        """Return the tensors to send: the pieces of each pack, and then the unpacked tensors."""
        pieces = [
            piece
            for pack, vector in zip(self.packs, joined, strict=True)
            for piece in (ops.split(vector, pack.pieces) if len(pack.pieces) > 1 else [vector])
        ]
        return [*pieces, *(tensors[position] for position in self.loose)]

    def restore(
        self, ops: TensorOps, arrived: Sequence[Tensor], whole: Sequence[Tensor] = ()
    ) -> list[Tensor]:
        """Undo `join` and `cut`. If the pieces are views of the packs, those as `whole` save a copy."""
        results: dict[int, Tensor] = {}
        remaining = iter(arrived)
        for number, pack in enumerate(self.packs):
            pieces = [next(remaining) for _ in pack.pieces]
            vector = pieces[0] if len(pieces) == 1 else whole[number] if whole else ops.concat(pieces)
            shapes = [self.kinds[position][0] for position in pack.positions]
            parts = ops.split(vector, [math.prod(shape) for shape in shapes])
            results.update(zip(pack.positions, map(ops.reshape, parts, shapes), strict=True))
        results.update(zip(self.loose, remaining, strict=True))
        return [results[position] for position in range(len(self.kinds))]


def _elements(kinds: Sequence[Kind], positions: Sequence[int]) -> int:
    return sum(math.prod(kinds[position][0]) for position in positions)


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
