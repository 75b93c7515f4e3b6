"""What one device does to its shard: masking the padding, and the moves of a reshard."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from distcore.allreduce import Peers
from distcore.backend.sharding import Region
from distcore.sharding import Mesh, ShardingSpec
from distcore.sharding.moves import AllGather, AllToAll, Keep, Move, Transfer
from distcore.sharding.tiled import Tiling
from distcore.tensors import Tensor, TensorOps
from distcore.tensors.shapes import narrow


def index_tensor(peers: Peers, like: Tensor | None = None) -> Tensor:
    """Return this device's place among its peers as an int32 scalar, on every backend."""
    if isinstance(peers.index, int):
        return peers.ops.from_numpy(np.array(peers.index, np.int32), like)
    return peers.index


def zero_padding(ops: TensorOps, region: Region, shard: Tensor, tiling: Tiling) -> Tensor:
    """Clear the part of a shard that lies past the end of the tensor, and so its gradient too."""
    for dim, padding in enumerate(tiling.spec.padding(tiling.shape)):
        if padding:
            length = tiling.shard_shape[dim]
            start = index_tensor(region.peers(tiling.spec.axes_of(dim)), shard) * length
            real = _along(ops, _count(ops, length, shard) + start < tiling.shape[dim], dim, len(tiling.shape))
            shard = ops.where(real, shard, ops.xp.zeros_like(shard))
    return shard


def apply_moves(
    ops: TensorOps, region: Region, shard: Tensor, source: Tiling, moves: Sequence[tuple[Move, ShardingSpec]]
) -> Tensor:
    """Carry out a plan on one device's padded shard."""
    for move, spec in moves:
        wanted = spec.shard_shape(source.shape)
        if isinstance(move, Keep):
            peers, length = region.peers(move.axes), wanted[move.dim]
            mine = _count(ops, length, shard) + index_tensor(peers, shard) * length
            shard = ops.take(ops.pad_to(shard, move.dim, length * peers.size), mine, move.dim)
        elif isinstance(move, AllGather):
            parts = region.peers(move.axes).fastest([shard]).all_gather(shard)
            shard = _fit(ops, ops.join(parts, move.dim), move.dim, wanted[move.dim])
        elif isinstance(move, AllToAll):
            peers = region.peers(move.axes)
            parts = peers.fastest([shard]).all_to_all(ops.cut(shard, move.target_dim, peers.size))
            shard = _fit(ops, ops.join(parts, move.source_dim), move.source_dim, wanted[move.source_dim])
        else:
            mesh, result = source.spec.mesh, None
            for transfers in move.rounds:
                result = _exchange(region.peers(mesh.axis_names), mesh, shard, transfers, wanted, result)
            shard = result
    return shard


def _exchange(
    peers: Peers,
    mesh: Mesh,
    shard: Tensor,
    transfers: Sequence[Transfer],
    wanted: tuple[int, ...],
    result: Any,
) -> Tensor:
    """Add one round's blocks to the result. All devices run the same code, on offsets that they look up."""
    ops, dims = peers.ops, range(len(wanted))
    place = {device: position for position, device in enumerate(mesh.device_ids)}
    offsets, starts, sizes = table = np.zeros((3, mesh.size, len(wanted)), np.int32)
    receives = np.zeros(mesh.size, np.int32)
    for transfer in transfers:
        offsets[place[transfer.source]] = transfer.source_offset
        table[1:, place[transfer.target]] = transfer.target_offset, transfer.size
        receives[place[transfer.target]] = 1
    me = ops.reshape(index_tensor(peers, shard), (1,))

    def mine(column: np.ndarray) -> Tensor:
        return ops.take(ops.from_numpy(column, shard), me, 0)

    def window(block: Tensor, dim: int, shifts: np.ndarray, length: int) -> Tensor:
        if not shifts.any():
            return _fit(ops, block, dim, length)
        last = ops.shape(block)[dim] - 1
        return ops.take(block, ops.xp.clip(_count(ops, length, shard) + mine(shifts), 0, last), dim)

    block = shard
    for dim in dims:
        block = window(block, dim, offsets[:, dim], int(sizes[:, dim].max()))
    if pairs := [(place[t.source], place[t.target]) for t in transfers if t.source != t.target]:
        block = peers.fastest([block]).permute(block, pairs)
    inside = ops.reshape(mine(receives) > 0, [1] * len(wanted))
    for dim in dims:
        block = window(block, dim, -starts[:, dim], wanted[dim])
        if (sizes[receives > 0, dim] != wanted[dim]).any():
            position = _count(ops, wanted[dim], shard) - mine(starts[:, dim])
            inside = inside & _along(
                ops, (position >= 0) & (position < mine(sizes[:, dim])), dim, len(wanted)
            )
    return ops.where(inside, block, ops.xp.zeros_like(block) if result is None else result)


def _count(ops: TensorOps, length: int, like: Tensor) -> Tensor:
    return ops.from_numpy(np.arange(length, dtype=np.int32), like)


def _along(ops: TensorOps, vector: Tensor, dim: int, ndim: int) -> Tensor:
    return ops.reshape(vector, [-1 if d == dim else 1 for d in range(ndim)])


def _fit(ops: TensorOps, tensor: Tensor, dim: int, length: int) -> Tensor:
    return (
        narrow(tensor, dim, 0, length) if ops.shape(tensor)[dim] > length else ops.pad_to(tensor, dim, length)
    )
