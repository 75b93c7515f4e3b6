"""Rules for layers with a split weight, and for their results, after Megatron-LM (Shoeybi et al., 2019).

A split of the output features gives a split result. A split of the input features gives each rank a term of
the result, and one all-reduce adds them.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from distcore_torch import _private
from distcore_torch._private import outline_of
from distcore_torch.models.sharded_dim import ShardedDim
from distcore_torch.parallel.tensor.split_tensor import RULES, SplitTensor, in_parts
from distcore_torch.rows.calls import rule
from distcore_torch.rows.objects import ordinary
from distcore_torch.rows.scope import now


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
        return SplitTensor.of(compute(_shared(ordinary(x), cut), weight.part, own_bias), dim, cut)
    result = cut.total(compute(part_of(x, dim, cut), weight.part, None))
    if bias is None:
        return result
    return result + ordinary(bias).to(result.dtype).reshape(-1, *[1] * (-1 - features))


def _shared(x: Tensor, cut: ShardedDim) -> Tensor:
    """Layers with one input, such as query, key and value, add up its gradient in one all-reduce."""
    if not (x.requires_grad and torch.is_grad_enabled()):
        return cut.share(x)
    state, last = (_private.version(x), cut.peers), now.last_shared
    if not (last and last[0] is x and last[1] == state):
        now.last_shared = x, state, cut.share(x)
    return now.last_shared[2]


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


# The operations through which an activation stays split, so that nothing is sent between two layers

_ELEMENTWISE = """
    add sub mul div true_divide neg pow square sqrt rsqrt exp erf abs tanh sigmoid clamp masked_fill
    relu gelu silu mish elu leaky_relu softplus
    __add__ __radd__ __sub__ __rsub__ __mul__ __rmul__ __truediv__ __neg__ __pow__
"""


def _each_part(func: Any, args: Sequence[Any], options: dict[str, Any], mixed: int = 0) -> Tensor | None:
    """Run a function that broadcasts its tensors, and mixes elements only in the last `mixed` dimensions."""
    tensors = [value for value in (*args, *options.values()) if isinstance(value, Tensor)]
    lead: Any = next(filter(in_parts, tensors), None)
    if lead is None or any(t.layout is not torch.strided or t.ndim < mixed for t in tensors):
        return None
    cut, back = lead.cut, lead.ndim - lead.cut_dim
    if back <= mixed or any(t.ndim >= back and t.shape[-back] not in (1, cut.size) for t in tensors):
        return None

    def own(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        if value.ndim >= back and value.shape[-back] == cut.size:
            return part_of(value, value.ndim - back, cut)
        return cut.share(ordinary(value))

    result = func(*map(own, args), **{name: own(value) for name, value in options.items()})
    return SplitTensor.of(result, result.ndim - back, cut)


def _elementwise(func: Any, *args: Any, **options: Any) -> Tensor | None:
    known = all(isinstance(value, Tensor | int | float | None) for value in args)
    return _each_part(func, args, options) if known and not options.get("inplace") else None


def _to(func: Any, x: Any, *args: Any, **options: Any) -> Tensor | None:
    match [*args, *options.values()]:
        case [torch.dtype() as dtype] if in_parts(x) and dtype.is_floating_point:
            return x if dtype == x.dtype else SplitTensor.of(x.part.to(dtype), x.cut_dim, x.cut)
    return None


def _cast(dtype: torch.dtype, func: Any, x: Any, **options: Any) -> Tensor | None:
    return None if options else _to(func, x, dtype)


def _dropout(func: Any, input: Any, p: float = 0.5, training: bool = True, inplace: bool = False) -> Any:
    if not training or p == 0:
        return input
    if inplace or not in_parts(input):
        return None
    # Peers share a random stream, so each draws the whole mask. Drawing only a part would repeat it.
    mask = func(input.part.new_ones(input.shape), p)
    return SplitTensor.of(input.part * input.cut.own(mask, input.cut_dim), input.cut_dim, input.cut)


def _softmax(func: Any, x: Any = None, *args: Any, **options: Any) -> Tensor | None:
    dim = args[0] if args else options.get("dim")
    if not in_parts(x) or not isinstance(dim, int) or dim % x.ndim == x.cut_dim:
        return None
    return SplitTensor.of(func(x.part, *args, **options), x.cut_dim, x.cut)


def _matmul(func: Any, *args: Any, **options: Any) -> Tensor | None:
    if len(args) != 2 or not isinstance(args[1], Tensor):
        return None
    return product(*args) if args[1].ndim == 2 else _each_part(func, args, options, 2)


def _attention(func: Any, *args: Any, **options: Any) -> Tensor | None:
    if len(args) not in (3, 4) or options.get("dropout_p"):
        return None
    query, key, value = args[:3]
    if options.get("enable_gqa") and in_parts(query) and query.cut_dim == query.ndim - 3:
        # Each rank needs just the key and value heads of its own query heads.
        cut, heads = query.cut, key.shape[-3]
        if cut.size % heads or cut.step % (cut.size // heads) or value.shape[-3] != heads:
            return None
        shared = ShardedDim(cut.peers, heads, cut.step // (cut.size // heads))
        key, value = (part_of(tensor, tensor.ndim - 3, shared) for tensor in (key, value))
        return _each_part(
            lambda q, *rest, **kw: func(q, key, value, *rest, **kw), (query, *args[3:]), options, 2
        )
    return _each_part(func, args, options, 2)


def _cat(func: Any, tensors: Any, dim: int = 0, **options: Any) -> Tensor | None:
    tensors = [tensor for tensor in tensors if tensor.shape != (0,)]  # As an empty cache of keys is.
    lead: Any = next(filter(in_parts, tensors), None)
    if lead is None or options or dim % lead.ndim == lead.cut_dim:
        return None
    if any(t.ndim != lead.ndim or t.shape[lead.cut_dim] != lead.cut.size for t in tensors):
        return None
    return SplitTensor.of(
        func([part_of(t, lead.cut_dim, lead.cut) for t in tensors], dim), lead.cut_dim, lead.cut
    )


def _contiguous(func: Any, x: Any, **options: Any) -> Tensor | None:
    if options or not in_parts(x) or x.is_contiguous():
        return None
    return SplitTensor.of(x.part.contiguous(), x.cut_dim, x.cut)


def _reorder(func: Any, x: Any = None, *args: Any, **options: Any) -> Tensor | None:
    if not in_parts(x):
        return None
    marker = torch.empty([2 if dim == x.cut_dim else 1 for dim in range(x.ndim)], device="meta")
    dim = func(marker, *args, **options).shape.index(2)
    return func(x, *args, **options).holding(func(x.part, *args, **options), dim, x.cut)


def _reshape(func: Any, x: Any = None, *args: Any, **options: Any) -> Tensor | None:
    """Stay split if each part is whole slices of one new dimension, as whole heads are."""
    if (
        not in_parts(x)
        or not x.numel()
        or any(isinstance(a, torch.dtype) for a in (*args, *options.values()))
    ):
        return None
    shape = func(torch.empty(x.shape, device="meta"), *args, **options).shape
    before, block = math.prod(x.shape[: x.cut_dim]), x.cut.step * math.prod(x.shape[x.cut_dim + 1 :])
    dim = next((d for d, size in enumerate(shape) if size > 1 and math.prod(shape[:d]) == before), None)
    if dim is None or block % (inner := math.prod(shape[dim + 1 :])):
        return None
    cut = ShardedDim(x.cut.peers, shape[dim], block // inner)
    part = x.part.reshape(*shape[:dim], cut.length, *shape[dim + 1 :])
    try:
        outline_of(x).view(shape)
    except RuntimeError:
        return SplitTensor.of(part, dim, cut)
    return x.view(shape).holding(part, dim, cut)


def _expand(func: Any, x: Any, *args: Any, **options: Any) -> Tensor | None:
    if not in_parts(x):
        return None
    view = func(x, *args, **options)
    dim = x.cut_dim + view.ndim - x.ndim
    return view.holding(x.part.expand(*view.shape[:dim], -1, *view.shape[dim + 1 :]), dim, x.cut)


def _index(func: Any, x: Any, index: Any) -> Tensor | None:
    """Stay split under slices, integers and new dimensions that leave the split dimension alone."""
    items = list(index) if isinstance(index, tuple) else [index]
    if not in_parts(x) or not all(i is None or i is ... or type(i) in (int, slice) for i in items):
        return None
    rest = [slice(None)] * (x.ndim - sum(type(item) in (int, slice) for item in items))
    at = items.index(...) if ... in items else len(items)
    items[at : at + 1] = rest
    place = [position for position, item in enumerate(items) if item is not None][x.cut_dim]
    if items[place] != slice(None):
        return None
    view, dim = func(x, index), sum(type(item) is not int for item in items[:place])
    return view.holding(x.part[tuple(items)], dim, x.cut)


_rule = functools.partial(rule, table=RULES)
_rule(_ELEMENTWISE, torch, Tensor, functional)(_elementwise)
_rule("softmax log_softmax", torch, Tensor, functional)(_softmax)
_rule("matmul __matmul__")(_matmul)
_rule("transpose permute unsqueeze t T mT")(_reorder)
_rule("view reshape flatten unflatten")(_reshape)
_rule("to", Tensor)(_to)
for _name in ("float", "half", "bfloat16", "double"):
    _rule(_name, Tensor)(functools.partial(_cast, getattr(torch, _name)))
_rule("contiguous", Tensor)(_contiguous)
_rule("expand", Tensor)(_expand)
_rule("__getitem__", Tensor)(_index)
_rule("cat", torch)(_cat)
_rule("dropout", functional)(_dropout)
_rule("scaled_dot_product_attention", functional)(_attention)
_rule("linear", functional)(_linear)
_rule("addmm", torch)(_addmm)
_rule("embedding", functional)(_embedding)
_rule("conv1d conv2d conv3d", functional)(_convolution)
