"""Sharded arrays in checkpoints. The core knows ordinary ones."""

from typing import Any

from distcore.backend import Tiling
from distcore.backend.checkpoints import Cell, Checkpoints, Node
from distcore.tensors import Tensor
from distcore_numpy.array import ShardedArray


class NumpyCheckpoints(Checkpoints):
    def open(self, node: Any) -> Node | None:
        if not isinstance(node, ShardedArray):
            return None
        return Cell(lambda: node, lambda _: node, id(node), in_place=True)

    def shards(self, native: Tensor, tiling: Tiling | None) -> list[Tensor]:
        return [native] if tiling is None else list(native.shards.values())
