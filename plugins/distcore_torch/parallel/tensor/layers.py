"""Dense, convolution and embedding layers whose weight is split, after Megatron-LM (Shoeybi et al., 2019).

A split of the output features gives a split result. A split of the input features gives each rank a term of
the result, and one all-reduce adds them.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from distcore_torch.models.outputs import ordinary
from distcore_torch.models.sharded_dim import ShardedDim
from distcore_torch.parallel.tensor.split_tensor import RULES, SplitTensor, in_parts


def part_of(tensor: Any, dim: int, cut: ShardedDim) -> Tensor:
    """Return this rank's part of any tensor. One that is split so already needs no communication."""
    if in_parts(tensor) and (tensor.cut_dim, tensor.cut) == (dim, cut):
        return tensor.part
    return cut.take(ordinary(tensor), dim)


def _layer(compute: Any, x: Any, weight: Any, bias: Any, features: int) -> Tensor | None:
    """Apply a layer whose weight is ``[out, in, ...]``. `features` is that dimension of x, from the end."""
    if not in_parts(weight) or weight.cut_dim > 1 or x.layout is not torch.strided or x.is_nested:
        return None
    if x.ndim < -features or x.shape[features] != weight.shape[1]:
        return None
    if bias is not None and bias.shape != weight.shape[:1]:
        return None
    cut, dim = weight.cut, x.ndim + features
    if weight.cut_dim == 0:
        own_bias = None if bias is None else part_of(bias, 0, cut)
        return SplitTensor.of(compute(cut.share(ordinary(x)), weight.part, own_bias), dim, cut)
    result = cut.total(compute(part_of(x, dim, cut), weight.part, None))
    if bias is None:
        return result
    return result + ordinary(bias).to(result.dtype).reshape(-1, *[1] * (-1 - features))


def _linear(func: Any, input: Any, weight: Any, bias: Any = None) -> Tensor | None:
    return _layer(func, input, weight, bias, -1) if weight.ndim == 2 else None


def product(x: Any, matrix: Any, bias: Any = None) -> Tensor | None:
    """Return ``x @ matrix + bias`` if the matrix is split."""
    if not (in_parts(matrix) and matrix.ndim == 2 and isinstance(x, Tensor)):
        return None
    transposed = matrix.t().holding(matrix.part.t(), 1 - matrix.cut_dim, matrix.cut)
    return _layer(functional.linear, x, transposed, bias, -1)


def _addmm(func: Any, *args: Any, **options: Any) -> Tensor | None:
    return (
        product(args[1], args[2], args[0]) if len(args) == 3 and args[1].ndim == 2 and not options else None
    )


def _convolution(func: Any, *args: Any, **options: Any) -> Tensor | None:
    if len(args) < 2 or (args[6] if len(args) > 6 else options.get("groups", 1)) != 1:
        return None
    x, weight, bias = *args[:2], args[2] if len(args) > 2 else options.pop("bias", None)
    return _layer(lambda *own: func(*own, *args[3:], **options), x, weight, bias, 1 - weight.ndim)


def _embedding(func: Any, input: Any, weight: Any, padding_idx: Any = None, **options: Any) -> Tensor | None:
    if not in_parts(weight) or options.get("max_norm") is not None or options.get("scale_grad_by_freq"):
        return None
    indices, cut = ordinary(input), weight.cut
    if weight.cut_dim == 1:
        return SplitTensor.of(func(indices, weight.part, padding_idx), indices.ndim, cut)
    padding = -1 if padding_idx is None else padding_idx % cut.size - cut.start
    # An index outside the whole table is outside every part too, so that all ranks raise PyTorch's error.
    invalid = (indices < 0) | (indices >= cut.size)
    elsewhere = (indices < cut.start) | (indices >= cut.start + cut.length)
    own = (indices - cut.start).masked_fill(elsewhere, 0).masked_fill(invalid, cut.length)
    rows = func(own, weight.part, padding if 0 <= padding < cut.length else None)
    return cut.total(rows.masked_fill(elsewhere.unsqueeze(-1), 0))


RULES.update(
    {functional.linear: _linear, torch.addmm: _addmm, functional.embedding: _embedding}
    | dict.fromkeys([functional.conv1d, functional.conv2d, functional.conv3d], _convolution)
)
