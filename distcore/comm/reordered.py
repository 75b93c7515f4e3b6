"""A group whose members are numbered in another order."""

from collections.abc import Sequence

from distcore.comm.group import Group
from distcore.tensors import Tensor, TensorOps


class ReorderedGroup(Group):
    """Member i is the inner group's member `order[i]`. Engines sort their ranks; a mesh need not."""

    def __init__(self, ops: TensorOps, inner: Group, order: Sequence[int]) -> None:
        self._ops = ops
        self._inner = inner
        self._order = list(order)
        self._inverse = [self._order.index(member) for member in range(len(order))]

    def all_reduce(self, tensors: Sequence[Tensor], op: str, *, overwrite: bool = False) -> list[Tensor]:
        return self._inner.all_reduce(tensors, op, overwrite=overwrite)

    def broadcast(self, tensors: Sequence[Tensor], root: int, *, overwrite: bool = False) -> list[Tensor]:
        return self._inner.broadcast(tensors, self._order[root], overwrite=overwrite)

    def all_gather(self, tensor: Tensor) -> Tensor:
        return self._take(self._inner.all_gather(tensor), self._order)

    def reduce_scatter(self, stacked: Tensor, op: str) -> Tensor:
        return self._inner.reduce_scatter(self._take(stacked, self._inverse), op)

    def all_to_all(self, stacked: Tensor) -> Tensor:
        return self._take(self._inner.all_to_all(self._take(stacked, self._inverse)), self._order)

    def permute(self, tensor: Tensor, pairs: Sequence[tuple[int, int]]) -> Tensor:
        return self._inner.permute(
            tensor, [(self._order[source], self._order[target]) for source, target in pairs]
        )

    def barrier(self) -> None:
        self._inner.barrier()

    def _take(self, stacked: Tensor, rows: Sequence[int]) -> Tensor:
        return self._ops.concat([stacked[row : row + 1] for row in rows])
