"""Sending floats at half precision without overflow or needless underflow."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from distcore.comm.group import Peers
from distcore.tensors import Tensor
from distcore.tensors.cell import StateCell
from distcore.tensors.shapes import stack

COMPRESSIONS = {"fp16": "float16", "bf16": "bfloat16"}

_FLOAT16_TOP = 15
"""Sums are kept under 2**15, half of float16's largest value, which leaves room for rounding."""
_LARGEST_SHIFT = {"float32": 126, "float64": 1022}
"""Scales stay normal numbers."""

Reduce = Callable[[Sequence[Tensor], str], list[Tensor]]


def reduce_compressed(
    peers: Peers,
    reduce: Reduce,
    tensors: Sequence[Tensor],
    op: str,
    wire: str,
    residuals: Sequence[StateCell] = (),
) -> list[Tensor]:
    """Sum or average float32 or float64 tensors, sending them as `wire`.

    With `residuals`, each tensor first gets back what rounding took from the one before it (Seide et al.,
    "1-bit stochastic gradient descent", 2014).
    """
    ops, xp = peers.ops, peers.ops.xp
    dtype = ops.dtype(tensors[0])
    if residuals:
        tensors = [tensor + cell.read() for tensor, cell in zip(tensors, residuals, strict=True)]
    if (wire, dtype) != ("bfloat16", "float32"):
        scales = _agree_on_scales(peers, reduce, tensors)
    else:  # These two have the same range, so only the sum on the way to a mean needs room.
        scales = [0.5 ** math.ceil(math.log2(peers.size)) if op == "mean" else 1] * len(tensors)
    scaled = list(map(_times, tensors, scales))
    sent = [ops.cast(tensor, wire) for tensor in scaled]
    for i, cell in enumerate(residuals):
        lost = (scaled[i] - ops.cast(sent[i], dtype)) / scales[i]
        # An inf or a NaN would come back in every later step.
        cell.write(xp.where(xp.isfinite(lost), lost, xp.zeros_like(lost)))
    sums = [ops.cast(total, dtype) for total in reduce(sent, "sum")]
    sums = [total / peers.size for total in sums] if op == "mean" else sums
    return [_times(total, 1 / scale) for total, scale in zip(sums, scales, strict=True)]


def _times(tensor: Tensor, scale: Any) -> Tensor:
    return tensor if isinstance(scale, int | float) and scale == 1 else tensor * scale


def _agree_on_scales(peers: Peers, reduce: Reduce, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Return, for each tensor, the power of two that brings its largest possible sum just into range."""
    ops, xp = peers.ops, peers.ops.xp
    # An inf or a NaN is sent as it is, and must not spoil the scale of its neighbours.
    peaks = stack(ops, [xp.max(xp.where(xp.isfinite(t), xp.abs(t), xp.zeros_like(t))) for t in tensors])
    limit = _LARGEST_SHIFT[ops.dtype(peaks)]
    top = _FLOAT16_TOP - math.ceil(math.log2(peers.size))
    (shifts,) = reduce([xp.clip(top - xp.ceil(xp.log2(peaks)), -limit, limit)], "min")
    return [ops.reshape(scale, ()) for scale in ops.split(2.0**shifts, [1] * len(tensors))]
