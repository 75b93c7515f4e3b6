"""Sending floats at half precision without overflow or needless underflow."""

import math
from collections.abc import Callable, Sequence

from distcore.allreduce.group import Peers
from distcore.tensors import Tensor
from distcore.tensors.shapes import stack

COMPRESSIONS = {"fp16": "float16", "bf16": "bfloat16"}

_FLOAT16_TOP = 15
"""Sums are kept under 2**15, half of float16's largest value, which leaves room for rounding."""
_LARGEST_SHIFT = {"float32": 126, "float64": 1022}
"""Scales stay normal numbers."""

Reduce = Callable[[Sequence[Tensor], str], list[Tensor]]


def reduce_compressed(
    peers: Peers, reduce: Reduce, tensors: Sequence[Tensor], op: str, wire: str
) -> list[Tensor]:
    """Sum or average float32 or float64 tensors, sending them as `wire`."""
    ops = peers.ops
    dtype = ops.dtype(tensors[0])
    if wire == "bfloat16" and dtype == "float32":  # The same range, so nothing needs scaling.
        return [ops.cast(t, dtype) for t in reduce([ops.cast(t, wire) for t in tensors], op)]
    scales = _agree_on_scales(peers, reduce, tensors)
    sums = reduce([ops.cast(t * scale, wire) for t, scale in zip(tensors, scales, strict=True)], "sum")
    divisor = peers.size if op == "mean" else 1
    return [ops.cast(total, dtype) / divisor / scale for total, scale in zip(sums, scales, strict=True)]


def _agree_on_scales(peers: Peers, reduce: Reduce, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Return, for each tensor, the power of two that brings its largest possible sum just into range."""
    ops, xp = peers.ops, peers.ops.xp
    # An inf or a NaN is sent as it is, and must not spoil the scale of its neighbours.
    peaks = stack(ops, [xp.max(xp.where(xp.isfinite(t), xp.abs(t), xp.zeros_like(t))) for t in tensors])
    limit = _LARGEST_SHIFT[ops.dtype(peaks)]
    top = _FLOAT16_TOP - math.ceil(math.log2(peers.size))
    (shifts,) = reduce([xp.clip(top - xp.ceil(xp.log2(peaks)), -limit, limit)], "min")
    return [ops.reshape(scale, ()) for scale in ops.split(2.0**shifts, [1] * len(tensors))]
