"""The part of the runtime that runs collectives."""

import functools
import numbers
from collections.abc import Iterable, Sequence
from typing import Any, cast

from distcore import activity, collectives
from distcore.allreduce import AllReduceAlgorithm, Peers, Reduction
from distcore.allreduce.transports import find_transport
from distcore.backend import Lane
from distcore.collectives.operands import Operands
from distcore.control.checks import INNER, Call, CollectiveChecker, Options
from distcore.errors import ArgumentError
from distcore.runtime.fast_path import FastPath
from distcore.runtime.guards import Allow, allow
from distcore.runtime.handles import Handle
from distcore.runtime.parts import RuntimeBase
from distcore.runtime.recounts import verify_gather, watch_sum
from distcore.runtime.sharded.blocks import index_tensor
from distcore.runtime.sharded.scope import current_scope
from distcore.sharding import Mesh
from distcore.tensors import Tensor, TensorOps

Axes = str | Sequence[str] | None

_GIVING_OWN_RESULTS = ("all_to_all", "permute", "reduce_scatter")


class CollectiveApi(RuntimeBase):
    """Checks a collective's arguments, has the ranks compare the call, and hands it to `collectives`."""

    world_size: int
    _ops: TensorOps
    _everyone: CollectiveChecker | None
    _fast_path: FastPath

    @allow(Allow.WHILE_OPEN)
    def all_reduce(
        self,
        tree: Any,
        op: str | None = None,
        *,
        algorithm: str | AllReduceAlgorithm = "auto",
        compression: str | None = None,
        weight: Any = None,
        inplace: bool = False,
        axis: Axes = None,
    ) -> Any:
        """Combine every process's values, giving all the same bits.

        Args:
            op: "sum", "mean", "min" or "max". The default is "sum", or "mean" when there is a weight.
            compression: "fp16" or "bf16" sends float32 and float64 values at half precision.
            weight: This process's weight in a mean, such as its number of tokens.
            inplace: Store the results in the inputs, where tensors are mutable: not inside `manual`.
        """
        is_sum = op in (None, "sum") and weight is None
        verify = watch_sum(self._ops, "all_reduce", tree) if is_sum else None
        result = self._all_reduce(tree, op, algorithm, compression, weight, inplace, axis)
        if verify:
            verify(result, self._peers(axis).size)
        return result

    def _all_reduce(
        self,
        tree: Any,
        op: str | None,
        algorithm: str | AllReduceAlgorithm,
        compression: str | None,
        weight: Any,
        inplace: bool,
        axis: Axes,
    ) -> Any:
        if algorithm == "auto" and compression is weight is axis is None:
            result = self._fast_path.all_reduce(tree, "sum" if op is None else op, inplace)
            if result is not None:
                return result
        call, where = self._begin("all_reduce", axis)
        with call:
            if weight is not None and op not in (None, "mean"):
                raise ArgumentError(f"all_reduce: a weight needs op='mean', not {op!r}.")
            reduction = Reduction(
                ("sum" if weight is None else "mean") if op is None else op, algorithm, compression
            )
            weighted = () if weight is None else (("weight", "given"),)
            entered = self._enter(
                call, "all_reduce", tree, axis, reduction.options + weighted + where, inplace=inplace
            )
            if (scope := current_scope()) and scope.variation and self._ops.is_tensor(weight):
                weight = scope.variation.weighing(weight)
            return collectives.all_reduce(*entered, reduction, weight, inplace and scope is None)

    @allow(Allow.THREADS)
    def start_all_reduce(
        self,
        tree: Any,
        op: str = "sum",
        *,
        algorithm: str | AllReduceAlgorithm = "auto",
        compression: str | None = None,
        axis: Axes = None,
    ) -> Handle:
        """Start `all_reduce` on a copy of the values, and return a handle whose `wait` gives the result."""
        name, site = "start_all_reduce", activity.calling_site()
        with self._background.preparing(name, functools.partial(self._peers, axis)):
            where = _where(*self._axes(axis))
            reduction = Reduction(op, algorithm, compression)
            operands = Operands(self._ops, name, tree, differentiable=True)
            operands.check_summable(reduction.op, self._peers(axis).size)
        _follow(operands, axis)
        lane = self._background.lane(reduction.algorithm, operands.tensors)
        peers, copies = self._peers(axis, lane), list(map(self._ops.copy, operands.tensors))
        options, outline = reduction.options + where, operands.outline()

        def reduce() -> list[Tensor]:
            self._background.borrow(copies)
            with peers.call(name, None if lane is Lane.CALLER else site) as call, operands.exact():
                call.describe(options, copies, outline)
                return reduction(peers, copies, overwrite=True)

        results = collectives.finishing(self._peers(axis) if operands.tracked else peers, operands, reduction)
        verify = watch_sum(self._ops, name, tree) if op == "sum" else None

        def finish(tensors: list[Tensor]) -> Any:
            result = results(tensors)
            if verify:
                verify(result, peers.size)
            return result

        return self._background.start(lane, reduce, finish)

    @allow(Allow.WHILE_OPEN)
    def broadcast(
        self, tree: Any, root: int = 0, *, algorithm: str = "auto", inplace: bool = False, axis: Axes = None
    ) -> Any:
        """Return the values of rank `root`, or with `axis`, of the process at that index along it."""
        call, where = self._begin("broadcast", axis)
        with call:
            transport, options = find_transport(algorithm), (("root", root), ("algorithm", algorithm), *where)
            entered = self._enter(call, "broadcast", tree, axis, options, inplace=inplace)
            return collectives.broadcast(*entered, transport, root, inplace and current_scope() is None)

    @allow(Allow.WHILE_OPEN)
    def all_gather(self, tree: Any, *, dim: int = 0, algorithm: str = "auto", axis: Axes = None) -> Any:
        """Concatenate every process's tensor along `dim`, where sizes may differ. Scalars form a vector."""
        call, where = self._begin("all_gather", axis)
        with call:
            transport, options = find_transport(algorithm), (("dim", dim), ("algorithm", algorithm), *where)
            free = dim if current_scope() is None and isinstance(dim, numbers.Integral) else None
            peers, operands = self._enter(call, "all_gather", tree, axis, options, free)
            operands.refuse_totals(peers.size)
            result = collectives.all_gather(peers, operands, transport, dim)
        verify_gather(self._ops, tree, result, dim, peers.size)
        return result

    @allow(Allow.WHILE_OPEN)
    def reduce_scatter(
        self, tree: Any, op: str = "sum", *, dim: int = 0, algorithm: str = "auto", axis: Axes = None
    ) -> Any:
        """Combine every process's tensor, and return this process's part of dimension `dim`."""
        call, where = self._begin("reduce_scatter", axis)
        with call:
            transport = find_transport(algorithm)
            options = ("op", op), ("dim", dim), ("algorithm", algorithm), *where
            entered = self._enter(call, "reduce_scatter", tree, axis, options)
            return collectives.reduce_scatter(*entered, transport, op, dim)

    @allow(Allow.WHILE_OPEN)
    def all_to_all(
        self,
        tree: Any,
        *,
        dim: int = 0,
        concat_dim: int | None = None,
        algorithm: str = "auto",
        axis: Axes = None,
    ) -> Any:
        """Send part i of `dim` to process i, and join what arrives along `concat_dim`, by default `dim`."""
        call, where = self._begin("all_to_all", axis)
        with call:
            transport, concat_dim = find_transport(algorithm), dim if concat_dim is None else concat_dim
            options = ("dim", dim), ("concat_dim", concat_dim), ("algorithm", algorithm), *where
            entered = self._enter(call, "all_to_all", tree, axis, options)
            return collectives.all_to_all(*entered, transport, dim, concat_dim)

    @allow(Allow.THREADS)
    def barrier(self, *, algorithm: str = "auto", axis: Axes = None) -> None:
        """Wait until every process has got here."""
        call, where = self._begin("barrier", axis)
        with call:
            transport = find_transport(algorithm)
            call.describe((("algorithm", algorithm), *where))
            transport.group(self._peers(axis), []).barrier()

    @allow(Allow.WHILE_OPEN)
    def permute(self, tree: Any, pairs: Iterable[tuple[int, int]], *, axis: Axes = None) -> Any:
        """Send values along (source, destination) pairs. Whoever is no destination gets zeros."""
        call, where = self._begin("permute", axis)
        with call:
            checked = collectives.read_pairs(pairs)
            options = ("pairs", tuple(sorted(checked))), *where
            return collectives.permute(*self._enter(call, "permute", tree, axis, options), checked)

    @allow(Allow.WHILE_OPEN)
    def axis_index(self, axis: Axes = None) -> Any:
        """Return this process's place along an axis, or inside `manual` this device's, as an int32 tensor."""
        peers = self._peers(axis)
        if (scope := current_scope()) and scope.variation:
            return scope.variation.differing(index_tensor(peers), scope.names(axis))
        return index_tensor(peers) if peers.uniform else peers.index

    def _begin(self, collective: str, axis: Axes) -> tuple[Call, Options]:
        """Return the scope of a call, and the options that identify its process group."""
        if (scope := current_scope()) is not None:
            return scope.call(collective, axis)
        checker = self._everyone
        if axis is None:
            return checker.call(collective) if checker else INNER, ()
        try:
            mesh, names = self._axes(axis)
        except ArgumentError:
            with checker.call(collective) if checker else INNER:
                raise
        checker = self._network.checker_along(cast(Mesh, mesh), names)
        return checker.call(collective) if checker else INNER, _where(mesh, names)

    def _enter(
        self,
        call: Call,
        collective: str,
        tree: Any,
        axis: Axes,
        options: Options,
        free: Any = None,
        *,
        inplace: bool = False,
    ) -> tuple[Peers, Operands]:
        per_device = current_scope() is not None
        operands = Operands(self._ops, collective, tree, per_device, differentiable=True, inplace=inplace)
        call.describe(options, operands.tensors, operands.outline(), free)
        _follow(operands, axis)
        return self._peers(axis), operands

    def _axes(self, axis: Axes) -> tuple[Mesh | None, tuple[str, ...]]:
        if axis is None:
            return None, ()
        mesh = self._sharder.default_mesh()
        if mesh is None:
            raise ArgumentError(
                f"axis={axis!r} names a mesh axis, and there is no mesh. Make one with rt.mesh(...)."
            )
        self._sharder.backend.check_fits(mesh)
        return mesh, mesh.names_of(axis)

    def _peers(self, axis: Axes, lane: Lane = Lane.CALLER) -> Peers:
        if (scope := current_scope()) is not None:
            return scope.peers(axis)
        mesh, names = self._axes(axis)
        return self._network.world(lane) if mesh is None else self._network.along(mesh, names, lane)


def _follow(operands: Operands, axis: Axes) -> None:
    if (scope := current_scope()) and scope.variation:
        scope.variation.follow(operands, scope.names(axis), operands.collective not in _GIVING_OWN_RESULTS)


def _where(mesh: Mesh | None, names: tuple[str, ...]) -> Options:
    return () if mesh is None else (("axis", names), ("mesh", mesh))
