"""A group whose members compare each call before any data moves."""

from collections.abc import Callable, Sequence
from typing import Any

from distcore.comm.group import Group
from distcore.control.checks import CollectiveChecker, Options
from distcore.control.checks.calls import NATIVE, SHARED
from distcore.tensors import Tensor, TensorOps


class CheckedGroup(Group):
    """Wraps the transport of every process group, so that no collective runs unchecked.

    A collective that is part of a larger call, such as a step of a ring, leaves the comparison to that one.
    """

    def __init__(self, inner: Group, checker: CollectiveChecker, shared: bool) -> None:
        self._inner = inner
        self._checker = checker
        self._current = checker.lanes.current
        self._path = SHARED if shared else NATIVE

    def all_reduce(self, tensors: Sequence[Tensor], op: str, *, overwrite: bool = False) -> list[Tensor]:
        return self._run(self._inner.all_reduce, tensors, (("op", op),), tensors, op, overwrite=overwrite)

    def broadcast(self, tensors: Sequence[Tensor], root: int, *, overwrite: bool = False) -> list[Tensor]:
        return self._run(
            self._inner.broadcast, tensors, (("root", root),), tensors, root, overwrite=overwrite
        )

    def all_gather(self, tensor: Tensor) -> Tensor:
        return self._run(self._inner.all_gather, [tensor], (), tensor)

    def reduce_scatter(self, stacked: Tensor, op: str) -> Tensor:
        return self._run(self._inner.reduce_scatter, [stacked], (("op", op),), stacked, op)

    def all_gather_rows(self, ops: TensorOps, tensor: Tensor) -> Tensor:
        return self._run(self._inner.all_gather_rows, [tensor], (), ops, tensor)

    def reduce_scatter_rows(self, ops: TensorOps, tensor: Tensor, members: int, op: str) -> Tensor:
        return self._run(self._inner.reduce_scatter_rows, [tensor], (("op", op),), ops, tensor, members, op)

    def all_to_all(self, stacked: Tensor) -> Tensor:
        return self._run(self._inner.all_to_all, [stacked], (), stacked)

    def permute(self, tensor: Tensor, pairs: Sequence[tuple[int, int]]) -> Tensor:
        return self._run(self._inner.permute, [tensor], (("pairs", tuple(pairs)),), tensor, pairs)

    def barrier(self) -> None:
        self._run(self._inner.barrier, [], ())

    def _run(
        self,
        method: Callable[..., Any],
        tensors: Sequence[Tensor],
        options: Options,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if (outer := self._current.call) is not None:
            outer.settle(self._path)
            return method(*args, **kwargs)
        with self._checker.call(method.__name__) as call:
            call.describe((*options, ("algorithm", self._path)), tensors)
            call.settle(self._path)
            return method(*args, **kwargs)
