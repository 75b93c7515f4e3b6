"""How a gradient passes back through a collective between processes.

It takes the collective's transpose, as a map on all ranks' tensors together: that of a sum is a sum, and that
of a gather is a reduce-scatter. A rank thus gets the gradient of the sum of all ranks' losses, which the
averaging of parameter gradients turns into their mean. This file has the parts that transposes are made of.
"""

from collections.abc import Callable, Sequence
from typing import Any

from distcore.collectives.operands import Adjoint, Gradients, Operands
from distcore.comm.group import Peers
from distcore.tensors import Tensor, TensorOps
from distcore.tensors.shapes import narrow

_PREFIX = "the gradient of "


def sending(peers: Peers, forward: Operands, send: Callable[[Operands], Any], free: Any = None) -> Adjoint:
    """Return an adjoint that is one collective, which has a gradient in turn.

    Ranks compare the call as any other. Their sizes may differ in dimension `free`.
    """
    collective = forward.collective

    def adjoint(gradients: Gradients) -> Gradients:
        name = _PREFIX + collective.removeprefix(_PREFIX)
        with peers.call(name) as call:
            operands = Operands(peers.ops, name, gradients, differentiable=True)
            call.describe((), operands.tensors, operands.outline(), free)
            return send(operands)

    return adjoint


def around(
    inner: Adjoint,
    before: Callable[[int, Tensor], Tensor] = lambda place, gradient: gradient,
    after: Callable[[int, Tensor], Tensor] = lambda place, gradient: gradient,
) -> Adjoint:
    """Return an adjoint that does local work on each gradient before and after the exchange."""

    def adjoint(gradients: Gradients) -> Gradients:
        arrived = inner({place: before(place, gradient) for place, gradient in gradients.items()})
        return {place: after(place, gradient) for place, gradient in arrived.items()}

    return adjoint


def to_winners(ops: TensorOps, of_sum: Adjoint, add_up: Adjoint, won: Callable[[], Gradients]) -> Adjoint:
    """Return the adjoint of a minimum or a maximum, from that of a sum. Ranks that tie get equal shares.

    `won` says where this rank's values are the result.
    """

    def adjoint(gradients: Gradients) -> Gradients:
        totals, xp = of_sum(gradients), ops.xp
        mine = {place: ops.cast(mask, ops.dtype(totals[place])) for place, mask in won().items()}
        return {
            place: totals[place] * mine[place] / xp.where(ties == 0, xp.ones_like(ties), ties)
            for place, ties in add_up(mine).items()
        }

    return adjoint


def matches(first: Tensor, second: Tensor) -> Tensor:
    """Return where two tensors are equal. In traced TensorFlow code, ``==`` would lose their shape."""
    return (first >= second) & (first <= second)


def stretches(ops: TensorOps, whole: Tensor, dim: int, lengths: Sequence[Any], longest: Any) -> Tensor:
    """Stack the ranks' slices of a gathered dimension, each padded to the longest."""
    if not all(isinstance(length, int) and length == longest for length in lengths):
        pieces, start = [], 0
        for length in lengths:
            pieces.append(ops.pad_to(narrow(whole, dim, start, start + length), dim, longest))
            start = start + length
        whole = ops.concat(pieces, dim)
    return ops.cut(whole, dim, len(lengths))
