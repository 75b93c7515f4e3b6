"""Finding the tensors that hold a NaN or an infinity."""

import functools
from typing import Any

import numpy as np

from distcore.checkpoint.store.header import DTYPES, name_of
from distcore.checkpoint.store.reader import Reader
from distcore.checkpoint.store.slices import chunk_indices

_HALF_INFINITY = {"float16": 0x7C00, "bfloat16": 0x7F80}
"""`np.isfinite` takes these one at a time, and comparing their bits is many times faster."""
_SCAN_ELEMENTS = 1 << 21


def is_finite(array: np.ndarray) -> bool:
    """Whether an array holds no NaN and no infinity."""
    if not array.size or not _can_be_infinite(array.dtype):
        return True
    if infinity := _HALF_INFINITY.get(name_of(array.dtype)):
        return bool((array.view(np.uint16) & 0x7FFF).max() < infinity)
    return bool(np.isfinite(array).all())


def scan(reader: Reader) -> frozenset[str]:
    """Read a checkpoint, and return the keys of the arrays that are not finite."""
    found = set()
    for key, info in reader.tensors.items():
        if key not in reader.aliases and _can_be_infinite(DTYPES[info.dtype]):
            boxes = chunk_indices(info.shape, _SCAN_ELEMENTS)
            if not all(is_finite(reader.read(key, box)) for box in boxes):
                found.add(key)
    for key in reader.per_rank:
        own = (reader.read_rank(key, rank) for rank in range(reader.world_size))
        if not all(is_finite(value) for value in own if isinstance(value, np.ndarray)):
            found.add(key)
    return frozenset(found)


@functools.cache
def _can_be_infinite(dtype: np.dtype[Any]) -> bool:
    return dtype.kind not in "biu"
