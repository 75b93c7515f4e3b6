"""Small eager exchanges that compare values between ranks, or make them equal."""

import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from distcore.allreduce import Peers
from distcore.tensors import ITEM_SIZES
from distcore_keras import storage


def gather(peers: Peers, numbers: Sequence[int]) -> list[list[int]]:
    """Return a few integers from each rank. If all have the same, that takes only a comparison."""
    mine = list(map(int, numbers))
    return peers.poll("comparing the ranks' state", mine) or [mine] * peers.size


def is_same_everywhere(peers: Peers, values: Sequence[Any]) -> bool:
    """Whether all ranks have arrays, or eager tensors, of the same shapes and contents."""
    total = 0
    for array in map(np.asarray, values if peers.size > 1 else ()):
        total = zlib.crc32(repr(array.shape).encode(), total)
        total = zlib.crc32(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data, total)
    return all(theirs == [total] for theirs in gather(peers, [total]))


def copy_from_first(peers: Peers, variables: Sequence[Any], what: str) -> None:
    """Give variables rank 0's values."""
    if peers.size > 1:
        stores = [storage(variable) for variable in variables if peers.ops.dtype(variable) in ITEM_SIZES]
        values = peers.from_first(list(map(peers.ops.operand, stores)), what)
        for store, value in zip(stores, values, strict=True):
            store.assign(value)
