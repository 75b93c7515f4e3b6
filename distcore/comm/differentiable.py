"""Collectives that autodiff can pass through."""

from collections.abc import Callable, Sequence

from distcore.comm.group import Group, Peers
from distcore.comm.packing import map_fused
from distcore.tensors import Tensor
from distcore.tensors.dtypes import FLOATS


def differentiable(peers: Peers) -> Peers:
    """Return the same peers for per-device code, where tensors have one shape and collectives a gradient."""
    return peers.wrapped(DifferentiableGroup, uniform=True)


class DifferentiableGroup(Group):
    """Pairs each collective with its transpose, as a linear map on all members' tensors together."""

    def __init__(self, peers: Peers, inner: Group) -> None:
        self._ops = peers.ops
        self._index = peers.index
        self._inner = inner

    def all_reduce(self, tensors: Sequence[Tensor], op: str, *, overwrite: bool = False) -> list[Tensor]:
        if self._ops.dtype(tensors[0]) not in FLOATS:
            return self._inner.all_reduce(tensors, op)

        def total(tensor: Tensor) -> Tensor:
            return self._inner.all_reduce([tensor], op)[0]

        def reduce(tensor: Tensor, packed: bool) -> Tensor:
            if op in ("min", "max"):  # Not linear: the framework decides who gets the gradient.
                return self._ops.extreme(self.all_gather(tensor), op)
            return self._linear(total, total, tensor)

        return map_fused(self._ops, reduce, tensors)

    def broadcast(self, tensors: Sequence[Tensor], root: int, *, overwrite: bool = False) -> list[Tensor]:
        xp = self._ops.xp

        def send(tensor: Tensor) -> Tensor:
            return self._inner.broadcast([tensor], root)[0]

        def collect(gradient: Tensor) -> Tensor:
            (total,) = self._inner.all_reduce([gradient], "sum")
            return xp.zeros_like(total) if isinstance(self._index, int) and self._index != root else total

        def spread(tensor: Tensor, packed: bool) -> Tensor:
            # A traced index is gone by the time `collect` runs, so it picks the root's gradient out here.
            if not isinstance(self._index, int) and self._ops.dtype(tensor) in FLOATS:
                tensor = xp.where(self._index == root, tensor, xp.zeros_like(tensor))
            return self._linear(send, collect, tensor)

        return map_fused(self._ops, spread, tensors)

    def all_gather(self, tensor: Tensor) -> Tensor:
        return self._linear(self._inner.all_gather, lambda g: self._inner.reduce_scatter(g, "sum"), tensor)

    def reduce_scatter(self, stacked: Tensor, op: str) -> Tensor:
        if op in ("min", "max") and self._ops.dtype(stacked) in FLOATS:
            return self._ops.extreme(self.all_to_all(stacked), op)
        share = self._ops.shape(stacked)[0] if op == "mean" else 1
        return self._linear(
            lambda t: self._inner.reduce_scatter(t, op), lambda g: self._inner.all_gather(g / share), stacked
        )

    def all_to_all(self, stacked: Tensor) -> Tensor:
        return self._linear(self._inner.all_to_all, self._inner.all_to_all, stacked)

    def permute(self, tensor: Tensor, pairs: Sequence[tuple[int, int]]) -> Tensor:
        back = [(target, source) for source, target in pairs]
        return self._linear(
            lambda t: self._inner.permute(t, pairs), lambda g: self._inner.permute(g, back), tensor
        )

    def barrier(self) -> None:
        self._inner.barrier()

    def _linear(
        self, forward: Callable[[Tensor], Tensor], adjoint: Callable[[Tensor], Tensor], tensor: Tensor
    ) -> Tensor:
        return (
            self._ops.linear(forward, adjoint, tensor)
            if self._ops.dtype(tensor) in FLOATS
            else forward(tensor)
        )
