"""The collectives on nests, as users call them, each with its gradient. See `adjoints`."""

import functools
import math
import numbers
import operator
from collections.abc import Callable, Iterable
from typing import Any

import attrs
import numpy as np

from distcore.allreduce.reduction import Reduction, check_op, result_dtype
from distcore.allreduce.transports import Transport
from distcore.collectives.adjoints import around, matches, sending, stretches, to_winners
from distcore.collectives.operands import Adjoint, Gradients, Operands
from distcore.comm.group import Group, Peers, map_batches
from distcore.comm.packing import map_fused
from distcore.errors import ArgumentError
from distcore.tensors import Tensor, TensorOps
from distcore.tensors.shapes import narrow, stack, static_size


def all_reduce(
    peers: Peers, operands: Operands, reduction: Reduction, weight: Any = None, inplace: bool = False
) -> Any:
    """See `Runtime.all_reduce`."""
    operands.check_summable(reduction.op, peers.size)
    if inplace:
        operands.check_in_place(reduction.op)
    overwrite = inplace and operands.may_overwrite()
    with operands.exact():
        if weight is None:
            finish = finishing(peers, operands, reduction, inplace)
            return finish(reduction(peers, operands.tensors, overwrite=overwrite))
        weight, is_tracked = _scalar_weight(peers, weight)

        def add_up(summing: Reduction, terms: list[Tensor]) -> list[Tensor]:
            return all_reduce(
                peers, Operands(peers.ops, operands.collective, terms, differentiable=True), summing
            )

        tensors = [operands.tracked.get(place, tensor) for place, tensor in enumerate(operands.tensors)]
        results = reduction.weighted_mean(
            peers, tensors, weight, add_up if operands.tracked or is_tracked else None
        )
        return operands.results(results, inplace=inplace)


def finishing(
    peers: Peers, operands: Operands, reduction: Reduction, inplace: bool = False
) -> Callable[[list[Tensor]], Any]:
    """Return the function that turns an all-reduce's tensors into its result. Call this before it runs."""
    if not operands.tracked:
        return functools.partial(operands.results, inplace=inplace)
    if reduction.op in ("sum", "mean"):
        return functools.partial(
            operands.results, inplace=inplace, adjoint=reducing(peers, operands, reduction)
        )
    ops, add_up = peers.ops, reducing(peers, operands, attrs.evolve(reduction, op="sum"))
    own = {place: ops.copy(operands.tensors[place]) for place in operands.tracked}

    def finish(results: list[Tensor]) -> Any:
        won = {place: matches(tensor, results[place]) for place, tensor in own.items()}
        return operands.results(
            results, inplace=inplace, adjoint=to_winners(ops, add_up, add_up, lambda: won)
        )

    return finish


def reducing(peers: Peers, operands: Operands, reduction: Reduction) -> Adjoint:
    """Return the adjoint of a sum or a mean, which is the same again."""
    return sending(peers, operands, lambda gradients: all_reduce(peers, gradients, reduction))


def broadcast(peers: Peers, operands: Operands, transport: Transport, root: int, inplace: bool) -> Any:
    """See `Runtime.broadcast`."""
    if not isinstance(root, numbers.Integral) or not 0 <= root < peers.size:
        raise ArgumentError(f"broadcast: root is {root!r}. Use one from 0 to {peers.size - 1}.")
    overwrite = inplace and operands.may_overwrite()

    def send(some: list[Tensor]) -> list[Tensor]:
        return transport.group(peers, some).broadcast(some, int(root), overwrite=overwrite)

    with operands.exact():
        results = map_batches(peers.ops, send, operands.tensors)
        adjoint = reducing(peers, operands, Reduction("sum", transport)) if operands.tracked else None
        if adjoint and peers.index != root:
            adjoint = around(adjoint, after=lambda place, total: peers.ops.xp.zeros_like(total))
        return operands.results(results, inplace=inplace, adjoint=adjoint)


def all_gather(peers: Peers, operands: Operands, transport: Transport, dim: int) -> Any:
    """See `Runtime.all_gather`."""
    ops = peers.ops
    tensors = [t if len(t.shape) else ops.reshape(t, (1,)) for t in operands.tensors]
    dims = [_dim(operands, i, tensor, dim) for i, tensor in enumerate(tensors)]
    results, sizes = [], []
    with operands.exact():
        for tensor, d in zip(tensors, dims, strict=True):
            group = transport.group(peers, [tensor])
            lengths, longest = _gather_lengths(peers, group, tensor, d)
            sizes.append((lengths, longest))
            even = all(isinstance(length, int) and length == longest for length in lengths)
            if even and d == 0 and static_size(ops, tensor):
                results.append(group.all_gather_rows(ops, tensor))
                continue
            stacked = _unless_empty(ops, group.all_gather, ops.pad_to(tensor, d, longest), peers.size)
            if even:
                results.append(ops.join(stacked, d))
            else:
                results.append(ops.concat([narrow(stacked[i], d, 0, n) for i, n in enumerate(lengths)], d))
        shapes = {place: ops.shape(source) for place, source in operands.tracked.items()}
        adjoint = around(
            sending(peers, operands, lambda stacks: reduce_scatter(peers, stacks, transport, "sum", 0)),
            lambda i, whole: stretches(ops, whole, dims[i], *sizes[i]),
            lambda i, own: ops.reshape(narrow(own[0], dims[i], 0, sizes[i][0][peers.index]), shapes[i]),
        )
        return operands.results(results, adjoint=adjoint)


def reduce_scatter(peers: Peers, operands: Operands, transport: Transport, op: str, dim: int) -> Any:
    """See `Runtime.reduce_scatter`."""
    check_op(op)
    operands.check_summable(op, peers.size)
    ops = peers.ops
    dims = [_dim(operands, i, tensor, dim) for i, tensor in enumerate(operands.tensors)]
    results = []
    with operands.exact():
        for tensor, d in zip(operands.tensors, dims, strict=True):
            tensor = ops.cast(tensor, result_dtype(ops.dtype(tensor), op))
            if d == 0 and static_size(ops, tensor) and tensor.shape[0] % peers.size == 0:
                results.append(
                    transport.group(peers, [tensor]).reduce_scatter_rows(ops, tensor, peers.size, op)
                )
                continue
            parts = ops.cut(tensor, d, peers.size)
            empty = static_size(ops, parts) == 0
            mine = parts[0] if empty else transport.group(peers, [parts]).reduce_scatter(parts, op)
            results.append(_trim(peers, mine, d, ops.shape(tensor)[d]))
        adjoint = sending(peers, operands, lambda parts: all_gather(peers, parts, transport, dim), dim)
        if op == "mean":
            adjoint = around(adjoint, lambda place, part: part / peers.size)
        elif op != "sum" and operands.tracked:
            gather, add_up = adjoint, reducing(peers, operands, Reduction("sum", transport))
            own, best = (
                {i: ops.copy(each[i]) for i in operands.tracked} for each in (operands.tensors, results)
            )

            def won() -> Gradients:
                return {place: matches(whole, own[place]) for place, whole in gather(best).items()}

            adjoint = to_winners(ops, gather, add_up, won)
        return operands.results(results, adjoint=adjoint)


def all_to_all(peers: Peers, operands: Operands, transport: Transport, dim: int, concat_dim: int) -> Any:
    """See `Runtime.all_to_all`."""
    ops = peers.ops
    dims = [
        (_dim(operands, i, t, dim), _dim(operands, i, t, concat_dim)) for i, t in enumerate(operands.tensors)
    ]
    results = []
    with operands.exact():
        for tensor, (d, concat_d) in zip(operands.tensors, dims, strict=True):
            parts = ops.cut(tensor, d, peers.size)
            if static_size(ops, parts) != 0:
                parts = transport.group(peers, [parts]).all_to_all(parts)
            results.append(ops.join(_trim(peers, parts, d + 1, ops.shape(tensor)[d]), concat_d))
        totals = {place: ops.shape(source)[dims[place][0]] for place, source in operands.tracked.items()}

        def unjoin(place: int, gradient: Tensor) -> Tensor:
            (d, concat_d), full = dims[place], -(-totals[place] // peers.size)
            return ops.pad_to(ops.cut(gradient, concat_d, peers.size), d + 1, full)

        adjoint = around(
            sending(peers, operands, lambda stacks: all_to_all(peers, stacks, transport, 0, 0)),
            unjoin,
            lambda i, parts: narrow(ops.join(parts, dims[i][0]), dims[i][0], 0, totals[i]),
        )
        return operands.results(results, adjoint=adjoint)


def permute(peers: Peers, operands: Operands, pairs: list[tuple[int, int]]) -> Any:
    """See `Runtime.permute`."""
    _check_pairs(pairs, peers.size)

    def send(some: list[Tensor]) -> list[Tensor]:
        group = peers.fastest(some)
        return map_fused(peers.ops, lambda tensor, _: group.permute(tensor, pairs), some)

    with operands.exact():
        results = map_batches(peers.ops, send, operands.tensors)
        back = [(target, source) for source, target in pairs]
        return operands.results(
            results, adjoint=sending(peers, operands, lambda each: permute(peers, each, back))
        )


def read_pairs(pairs: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    """Return the pairs of a permutation as Python integers."""
    try:
        return [(operator.index(source), operator.index(target)) for source, target in pairs]
    except (TypeError, ValueError):
        raise ArgumentError(
            f"permute: pairs is {pairs!r:.200}. Give (source, destination) integers."
        ) from None


def _check_pairs(pairs: list[tuple[int, int]], size: int) -> None:
    for side in zip(*pairs, strict=True):
        if len(set(side)) < len(side) or not set(side) <= set(range(size)):
            raise ArgumentError(
                f"permute: in {pairs!r:.200}, each of 0 to {size - 1} may be a source once and a "
                "destination once."
            )


def _scalar_weight(peers: Peers, weight: Any) -> tuple[Any, bool]:
    """Return the weight of a mean, and whether it may need a gradient."""
    ops = peers.ops
    if not isinstance(weight, np.ndarray | np.generic) and ops.is_tensor(weight):
        given = Operands(ops, "all_reduce's weight", weight, peers.uniform, differentiable=True)
        if static_size(ops, given.tensors[0]) == 1:
            return ops.reshape(given.tracked.get(0, given.tensors[0]), ()), bool(given.tracked)
    elif isinstance(weight, numbers.Real | np.ndarray | np.generic) and np.asarray(weight).size == 1:
        number = float(np.asarray(weight).item())
        if 0 <= number < math.inf:
            return number, False
    raise ArgumentError(f"all_reduce: weight is {weight!r}. Give one finite number per process, 0 or more.")


def _dim(operands: Operands, index: int, tensor: Tensor, dim: int) -> int:
    ndim = len(tensor.shape)
    if ndim == 0:
        raise ArgumentError(
            f"{operands.name(index)} is a scalar, which cannot be split. Use all_reduce or all_gather."
        )
    if not isinstance(dim, numbers.Integral) or not -ndim <= dim < ndim:
        raise ArgumentError(
            f"{operands.name(index)} has shape {tuple(tensor.shape)} and no dimension {dim!r}. "
            f"Use one from {-ndim} to {ndim - 1}."
        )
    return int(dim) % ndim


def _gather_lengths(peers: Peers, group: Group, tensor: Tensor, dim: int) -> tuple[list[Any], Any]:
    """Return each peer's size in one dimension, and the largest. In traced code they are tensors."""
    ops = peers.ops
    length = ops.shape(tensor)[dim]
    if peers.size == 1 or peers.uniform:
        return [length] * peers.size, length
    mine = ops.from_numpy(np.array(length, np.int32), tensor) if isinstance(length, int) else length
    lengths = group.all_gather(mine)
    if ops.is_traced(lengths):
        return [lengths[i] for i in range(peers.size)], ops.xp.max(lengths)
    known = ops.to_numpy(lengths).tolist()
    return known, max(known)


def _unless_empty(ops: TensorOps, gather: Callable[[Tensor], Tensor], tensor: Tensor, copies: int) -> Tensor:
    return stack(ops, [tensor] * copies) if static_size(ops, tensor) == 0 else gather(tensor)


def _trim(peers: Peers, part: Tensor, dim: int, total: Any) -> Tensor:
    """Cut the padding off this peer's part of a dimension of size `total`."""
    if peers.uniform:
        return part
    full = peers.ops.shape(part)[dim]
    left = total - peers.index * full
    if isinstance(left, int):
        return part if left >= full else narrow(part, dim, 0, max(left, 0))
    return narrow(part, dim, 0, peers.ops.xp.clip(left, 0, full))
