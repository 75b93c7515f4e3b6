"""Comparing values between ranks in small eager exchanges, or making them equal."""

import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from distcore.allreduce import Peers
from distcore.tensors import ITEM_SIZES
from distcore_keras import storage


def sum_of_bits(tensor: tf.Tensor) -> tf.Tensor:
    """Return a sum over all of a tensor's memory, which is exact in any order. GPUs have all its ops."""
    numbers = tf.cast(tensor, tf.uint8) if tensor.dtype == tf.bool else tensor
    raw = tf.reshape(tf.bitcast(numbers, tf.uint8), [-1])
    end = tf.size(raw, tf.int64) // 8 * 8
    words = tf.bitcast(tf.reshape(raw[:end], [-1, 8]), tf.int64)
    return tf.reduce_sum(words) + tf.reduce_sum(tf.cast(raw[end:], tf.int64))


def hashed_strings(value: Any) -> Any:
    """Return a number for each string of a tensor, and anything else as it is."""
    is_text = isinstance(value, tf.Tensor) and value.dtype == tf.string
    return tf.strings.to_hash_bucket_fast(value, 1 << 62) if is_text else value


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
