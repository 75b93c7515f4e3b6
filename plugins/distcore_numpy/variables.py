"""`VarWrapper` on NumPy: arrays that are written in place."""

from typing import Any

import numpy as np

from distcore.backend import Storage, Write
from distcore.tensors import Tensor
from distcore_numpy.array import ShardedArray


class ArrayStorage(Storage):
    def read(self) -> Tensor:
        return self.raw.copy()

    def write(self, value: Tensor, how: Write) -> Any:
        for old, new in zip(_parts(self.raw), _parts(value), strict=True):
            old[...] = how.apply(old, new)

    def replace(self, value: Tensor) -> None:
        self.raw = value.copy()


def _parts(array: Tensor) -> list[np.ndarray]:
    return list(array.shards.values()) if isinstance(array, ShardedArray) else [array]
