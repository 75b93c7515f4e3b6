"""The group of one."""

from collections.abc import Sequence

from distcore.allreduce.group import Group
from distcore.tensors import Tensor, TensorOps


class SoloGroup(Group):
    """Collectives with nobody else: each result is the member's own value."""

    def __init__(self, ops: TensorOps) -> None:
        self._ops = ops

    def all_reduce(self, tensors: Sequence[Tensor], op: str, *, overwrite: bool = False) -> list[Tensor]:
        return self.broadcast(tensors, 0, overwrite=overwrite)

    def broadcast(self, tensors: Sequence[Tensor], root: int, *, overwrite: bool = False) -> list[Tensor]:
        return [tensor if overwrite else self._ops.copy(tensor) for tensor in tensors]

    def all_gather(self, tensor: Tensor) -> Tensor:
        return self._ops.reshape(self._ops.copy(tensor), (1, *self._ops.shape(tensor)))

    def reduce_scatter(self, stacked: Tensor, op: str) -> Tensor:
        return self._ops.reshape(self._ops.copy(stacked), self._ops.shape(stacked)[1:])

    def all_to_all(self, stacked: Tensor) -> Tensor:
        return self._ops.copy(stacked)

    def permute(self, tensor: Tensor, pairs: Sequence[tuple[int, int]]) -> Tensor:
        return self._ops.copy(tensor) if pairs else self._ops.xp.zeros_like(tensor)

    def barrier(self) -> None:
        """There is nobody to wait for."""
