"""Fusing small tensors, so that they share the fixed cost of one collective."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

from distcore.tensors import Tensor, TensorOps
from distcore.tensors.dtypes import ITEM_SIZES
from distcore.tensors.shapes import static_size

SMALL_BYTES = 1 << 20
"""Above this, copying a tensor into a pack costs more than a collective of its own."""
PACK_BYTES = 16 << 20

Key = TypeVar("Key", bound=Hashable)


def group_indices(keys: Iterable[Key]) -> dict[Key, list[int]]:
    """Return the positions of each distinct key, in order of first appearance."""
    groups: dict[Key, list[int]] = {}
    for index, key in enumerate(keys):
        groups.setdefault(key, []).append(index)
    return groups


def fill_buckets(sizes: Iterable[tuple[int, int]], capacity: int) -> list[list[int]]:
    """Cut (index, bytes) pairs into runs of indices that fit the capacity. A larger item stands alone."""
    buckets: list[list[int]] = []
    filled = 0
    for index, size in sizes:
        if not buckets or filled + size > capacity:
            buckets.append([])
            filled = 0
        buckets[-1].append(index)
        filled += size
    return buckets


def map_fused(
    ops: TensorOps, collective: Callable[[Tensor, bool], Tensor], tensors: Sequence[Tensor]
) -> list[Tensor]:
    """Apply an elementwise collective to tensors of one dtype, packing the small ones together.

    The collective's second argument says that the tensor is such a pack, which it may overwrite.
    """
    if len(tensors) == 1:
        return [collective(tensors[0], False)]
    item = ITEM_SIZES[ops.dtype(tensors[0])]
    # Packing a tensor that automatic axes split would gather it.
    sizes = [None if ops.is_global(tensor) else static_size(ops, tensor) for tensor in tensors]
    small = {i: size for i, size in enumerate(sizes) if size is not None and size * item <= SMALL_BYTES}
    results: dict[int, Tensor] = {}
    for pack in fill_buckets(((i, size * item) for i, size in small.items()), PACK_BYTES):
        if len(pack) > 1:
            flat = collective(ops.concat([ops.reshape(tensors[i], (-1,)) for i in pack]), True)
            for i, piece in zip(pack, ops.split(flat, [small[i] for i in pack]), strict=True):
                results[i] = ops.reshape(piece, ops.shape(tensors[i]))
    return [results[i] if i in results else collective(t, False) for i, t in enumerate(tensors)]
