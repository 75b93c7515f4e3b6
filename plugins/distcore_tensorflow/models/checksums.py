"""Telling cheaply whether ranks have the same arrays."""

import zlib
from collections.abc import Sequence

import numpy as np


def checksum(arrays: Sequence[np.ndarray]) -> int:
    """Return 32 bits that depend on the shapes and the contents of arrays."""
    total = zlib.crc32(repr([array.shape for array in arrays]).encode())
    for array in arrays:
        total = zlib.crc32(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data, total)
    return total
