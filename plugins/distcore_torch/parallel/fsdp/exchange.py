"""The collectives of one block under fsdp, over distcore's transports.

A block is packed into one buffer for each collective. Shared memory is as quick as that packing, so there
the parameters of a large block are sent without packing.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import attrs
import torch

from distcore.allreduce import Peers, Reduction
from distcore.backend import Heap, group_indices
from distcore_torch.memory import sendable
from distcore_torch.models import gathering
from distcore_torch.models.sharded_dim import ShardedDim
from distcore_torch.models.sharded_parameter import SAME_PATH
from distcore_torch.models.sharded_tensor import Sharded
from distcore_torch.transport.checks import on_any, require_all

UNPACKED_BYTES = 256 << 10
"""From this much of a block on each rank, packing costs more than the collectives that it saves."""

_REDUCE = "reduce the gradients of"
_FLAGS = -1


@attrs.frozen
class Exchange:
    """Gathers parameters that one batch axis splits, and scatters their gradients.

    The `sharers` split the parameters. The `replicas` lie along the other batch axes.
    """

    batch: Peers
    sharers: Peers
    replicas: Peers
    heap: Heap | None
    """Trims what blocks leave behind, unless the plan spends memory to save time."""
    unpacked_bytes: int = attrs.field(factory=lambda: UNPACKED_BYTES)

    def gather(self, members: Sequence[Sharded]) -> list[torch.Tensor]:
        """Return each member's part, in memory of its own."""
        self._begin("gather", members)
        parts = [member.shard.new_empty(part_shape(member)) for member in members]
        run = self._gather_unpacked if self._is_large(members) else self._gather_packed
        with self.batch.routine():
            for group in _by_dtype(members):
                run([(sendable(members[i].shard), sendable(parts[i]), *_cut(members[i])) for i in group])
        return parts

    def scatter(
        self, members: Sequence[Sharded], gradients: Sequence[torch.Tensor | None]
    ) -> list[torch.Tensor | None]:
        """Return this rank's shard of the mean of each part's gradient. One that no rank has stays None."""
        self._begin(_REDUCE, members)
        ops, size, reduction = self.sharers.ops, self.sharers.size, members[0].stored.reduction
        is_large = self._is_large(members) and _has_reduce_scatter(reduction)
        # Which gradients the ranks have travels with them. Only a rank that lacks one has to read that.
        flags = sendable(members[0].shard).new_ones(size, len(members))
        for i in (missing := [i for i, gradient in enumerate(gradients) if gradient is None]):
            flags[:, i] = 0

        def stack(i: int) -> torch.Tensor:
            if i == _FLAGS:
                return flags
            term = sendable(ops.operand(_term(members[i], gradients[i])))
            return ops.cut(term, _cut(members[i])[0], size)

        groups = [[i] for i in range(len(members))] if is_large else list(_by_dtype(members))
        if is_large or reduction.compression:  # Beside the flags, small gradients would lose their digits.
            groups.append([_FLAGS])
        else:
            groups[0].append(_FLAGS)
        means: dict[int, torch.Tensor] = {}
        with self.batch.routine():
            for group in groups:
                means.update(
                    zip(group, self._scatter_packed(reduction, list(map(stack, group))), strict=True)
                )
        anywhere = means[_FLAGS].tolist() if missing else [1] * len(members)
        return [_shard(member, means[i]) if anywhere[i] else None for i, member in enumerate(members)]

    def scatter_differentiably(
        self, members: Sequence[Sharded], gradients: Sequence[torch.Tensor | None]
    ) -> list[torch.Tensor | None]:
        """Do the same in a pass that makes a graph. The results are sharded tensors."""
        self._begin(_REDUCE, members)
        anywhere = on_any(self.batch, [gradient is not None for gradient in gradients])
        return [
            gathering.scatter(member, _term(member, gradient)) if wanted else None
            for member, gradient, wanted in zip(members, gradients, anywhere, strict=True)
        ]

    def _begin(self, action: str, members: Sequence[Sharded]) -> None:
        """Make sure that all ranks are at this block."""
        if self.heap and members[0].shard.is_cpu:
            self.heap.trim()
        require_all(self.batch, f"{action} the block with {members[0].stored.path}", SAME_PATH)

    def _is_large(self, members: Sequence[Sharded]) -> bool:
        if self.batch.shared is None or not members[0].shard.is_cpu:
            return False
        sizes = [math.prod(part_shape(each)) * each.shard.itemsize for each in members]
        return all(sizes) and sum(sizes) >= self.unpacked_bytes * self.sharers.size

    def _gather_packed(self, moves: Sequence[tuple[torch.Tensor, torch.Tensor, int, ShardedDim]]) -> None:
        ops, size = self.sharers.ops, self.sharers.size
        padded = [ops.pad_to(shard, dim, cut.step) for shard, _, dim, cut in moves]
        sent = torch.cat([each.reshape(-1) for each in padded])
        pieces = self.sharers.fastest([sent]).all_gather(sent).split([each.numel() for each in padded], 1)
        for piece, shard, (_, part, dim, cut) in zip(pieces, padded, moves, strict=True):
            stack = piece.view(size, *shard.shape)
            if cut.size == size * cut.step:
                part.unflatten(dim, (size, cut.step)).copy_(stack.movedim(0, dim))
            else:
                part.copy_(ops.join(stack, dim).narrow(dim, 0, cut.size))

    def _gather_unpacked(self, moves: Sequence[tuple[torch.Tensor, torch.Tensor, int, ShardedDim]]) -> None:
        """Broadcast each shard into its place, since an all-gather would allocate new tensors."""
        sharers = self.sharers
        for shard, part, dim, cut in moves:
            part.narrow(dim, cut.start, cut.length).copy_(shard)
        for root in range(sharers.size):
            places = [
                part.narrow(dim, root * cut.step, min(cut.step, cut.size - root * cut.step))
                for _, part, dim, cut in moves
                if root * cut.step < cut.size
            ]
            received = sharers.fastest(places).broadcast(places, root, overwrite=True) if places else []
            for place, value in zip(places, received, strict=True):
                sharers.ops.write(place, value)

    def _scatter_packed(self, reduction: Reduction, stacks: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        if len(stacks) == 1:
            return [self._reduce_scatter(reduction, stacks[0])]
        rows = [stack.reshape(self.sharers.size, -1) for stack in stacks]
        pieces = self._reduce_scatter(reduction, torch.cat(rows, 1)).split([row.shape[1] for row in rows])
        return [piece.view(stack.shape[1:]).clone() for piece, stack in zip(pieces, stacks, strict=True)]

    def _reduce_scatter(self, reduction: Any, stacked: torch.Tensor) -> torch.Tensor:
        if not _has_reduce_scatter(reduction):
            return reduction(self.batch, [stacked], overwrite=True)[0][self.sharers.index]
        own = reduction.algorithm.group(self.sharers, [stacked]).reduce_scatter(stacked, "mean")
        return reduction(self.replicas, [own], overwrite=True)[0] if self.replicas.size > 1 else own


def part_shape(member: Sharded) -> list[int]:
    """Return the shape of a parameter that is gathered along the batch axis."""
    dim, cut = _cut(member)
    shape = list(member.shard.shape)
    shape[dim] = cut.size
    return shape


def _term(member: Sharded, gradient: torch.Tensor | None) -> torch.Tensor:
    return member.shard.new_zeros(part_shape(member)) if gradient is None else gradient


def _shard(member: Sharded, mean: torch.Tensor) -> torch.Tensor:
    dim, cut = _cut(member)
    own = mean.narrow(dim, 0, cut.length).contiguous()
    return torch.view_as_complex(own) if member.is_complex() else own


def _cut(member: Sharded) -> tuple[int, ShardedDim]:
    return next(iter(member.stored.batch_cuts.items()))


def _by_dtype(members: Sequence[Sharded]) -> Iterator[list[int]]:
    yield from group_indices(member.dtype for member in members).values()


def _has_reduce_scatter(reduction: Reduction) -> bool:
    """Compression and the other algorithms exist only as all-reduces."""
    return reduction.compression is None and reduction.transport is not None
