"""Reductions. Across the rows, each rank reduces its own and the ranks combine the results."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from distcore import ArgumentError
from distcore.tensors import TensorOps
from distcore_torch._private import untraced
from distcore_torch.rows.aligning import own, sizes_of
from distcore_torch.rows.calls import argument, rule
from distcore_torch.rows.rules import indexing
from distcore_torch.rows.rules.dimensions import ALL, along
from distcore_torch.rows.rules.elementwise import broadcasting
from distcore_torch.rows.scope import mixes_rows
from distcore_torch.rows.tensor import Rows, rows_in
from distcore_torch.rows.total import as_total


def total(x: Rows, partial: Tensor) -> Tensor:
    """Add up what each rank computed from its rows of a batch."""
    mixes_rows()
    return as_total(x.owners.group.total(partial))


@untraced
def terms_of_mean(ops: TensorOps, values: Any, weight: Any) -> tuple[Callable[[Tensor], Tensor], Any, Any]:
    """See `Training.terms_of_mean`. A weight has the values' leading dimensions."""
    lead = values if type(values) is Rows else weight
    tensors = [
        v if v is None or ops.is_tensor(v) else ops.from_numpy(np.asarray(v)) for v in (values, weight)
    ]
    if weight is not None and lead.row_dim < min(tensor.ndim for tensor in tensors):
        sizes = [sizes_of(tensor)[lead.row_dim] for tensor in tensors]
        if not set(sizes) <= {1, lead.owners.size, lead.owners.count}:
            raise ArgumentError(
                f"mean: the weight has {sizes[1]} rows and the values {sizes[0]}. Give one weight per "
                "value, or per row."
            )
    for rows in rows_in(tensors):
        rows.owners.group.operands.note_history(rows.history)
    values, weight = (ops.own_rows(own(tensor, lead.row_dim, lead.owners)) for tensor in tensors)
    return functools.partial(total, lead), values, weight


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in (torch.float16, torch.bfloat16) else dtype


def _keepdim(args: Any, kwargs: dict[str, Any], position: int = 2) -> bool:
    return bool(argument(args, kwargs, position, "keepdim keepdims", False))


def _count(x: Rows, dims: list[int]) -> int:
    return math.prod(x.sizes()[dim] for dim in dims)


def _result_dtype(x: Rows, name: str, asked: torch.dtype | None) -> torch.dtype:
    """Autocast and integers change it, and PyTorch refuses some."""
    return getattr(torch, name)(x.part.new_zeros(1), dtype=asked).dtype


def _sum(func: Any, x: Rows, dims: list[int], args: Any, kwargs: dict[str, Any]) -> Tensor:
    name, keepdim = func.__name__, _keepdim(args, kwargs)
    dtype = _result_dtype(x, name, kwargs.get("dtype"))
    add = torch.nansum if name.startswith("nan") else torch.sum
    result = total(x, add(x.part, dims, keepdim, dtype=_wide(dtype)))
    if name.endswith("mean"):
        result = result / ((~x.isnan()).sum(dims, keepdim) if name == "nanmean" else _count(x, dims))
    return result.to(dtype)


def _truth(func: Any, x: Rows, dims: list[int], args: Any, kwargs: dict[str, Any]) -> Tensor:
    found = total(x, (x.part != 0).sum(dims, _keepdim(args, kwargs)))
    if func.__name__ == "count_nonzero":
        return found
    answer = found > 0 if func.__name__ == "any" else found == _count(x, dims)
    return answer.to(torch.uint8) if x.dtype == torch.uint8 else answer


def _extreme(func: Any, x: Rows, dims: list[int], args: Any, kwargs: dict[str, Any]) -> Any:
    op, is_pair = func.__name__.removeprefix("a"), func.__name__[0] != "a" and (len(args) > 1 or bool(kwargs))
    if is_pair or 0 in x.sizes() or 0 in x.owners.counts:
        return NotImplemented
    mixes_rows()
    mine = getattr(torch, f"a{op}")(x.part.detach(), dims, keepdim=True)
    result = x.owners.group.reduce(mine, op)
    if x.part.requires_grad and torch.is_grad_enabled():
        # Equal values share the gradient, wherever they are. The term that carries it is zero.
        is_extreme = x.part == result
        change = torch.where(is_extreme & result.isfinite(), x.part - result, 0).sum(dims, keepdim=True)
        change, ties = total(x, torch.stack([change, is_extreme.sum(dims, keepdim=True, dtype=change.dtype)]))
        result = result + change / ties.detach().clamp(min=1)
    return as_total(result if _keepdim(args, kwargs) else result.squeeze(dims))


def _logsumexp(func: Any, x: Rows, dims: list[int], args: Any, kwargs: dict[str, Any]) -> Tensor:
    shift = x.detach().amax(dims, keepdim=True).nan_to_num(posinf=0, neginf=0)
    result = (x - shift).exp().sum(dims, keepdim=True).log() + shift
    return result if _keepdim(args, kwargs) else result.squeeze(dims)


def _spread(func: Any, x: Rows, dims: list[int], args: Any, kwargs: dict[str, Any]) -> Any:
    if x.dtype.is_complex:
        return NotImplemented
    given = args[1] if len(args) > 1 and isinstance(args[1], bool) else argument(args, kwargs, 2, "unbiased")
    correction = next(value for value in (kwargs.get("correction"), given, 1) if value is not None)
    wide, keepdim = x.to(_wide(x.dtype)), _keepdim(args, kwargs, 3)
    mean = wide.mean(dims, keepdim=True)
    spread = (wide - mean).square().sum(dims, keepdim=keepdim) / max(_count(x, dims) - correction, 0)
    spread = (_root(spread, 2) if func.__name__.startswith("std") else spread).to(x.dtype)
    if not func.__name__.endswith("mean"):
        return spread
    return spread, (mean if keepdim else mean.squeeze(dims)).to(x.dtype)


def _root(value: Tensor, order: float) -> Tensor:
    """Like PyTorch's norms, this has the gradient 0 at 0."""
    return torch.where(value == 0, 0, torch.where(value == 0, 1, value) ** (1 / order))


def _norm(func: Any, x: Rows, dims: list[int], args: Any, kwargs: dict[str, Any]) -> Any:
    order = argument(args, kwargs, 1, "p ord")
    if func is torch.linalg.norm and len(dims) > 1 and order not in (None, "fro"):
        return NotImplemented
    order, keepdim = 2 if order in (None, "fro") else order, _keepdim(args, kwargs, 3)
    if isinstance(order, str) or order <= 0 or kwargs.get("dtype"):
        return NotImplemented
    size = x.abs()
    if order == math.inf:
        return size.amax(dims, keepdim)
    return _root((size.to(_wide(size.dtype)) ** order).sum(dims, keepdim), order).to(size.dtype)


rule("sum mean nansum nanmean")(along(1, ALL, _sum))
rule("any all count_nonzero")(along(1, ALL, _truth))
rule("amax amin")(along(1, ALL, _extreme))
rule("logsumexp", torch, Tensor, torch.special)(along(1, ALL, _logsumexp))
rule("var std var_mean std_mean")(along(1, ALL, _spread))
rule("norm vector_norm", torch, Tensor, torch.linalg)(along(2, ALL, _norm))
rule("prod aminmax")(along(1, ALL))
_largest = along(1, ALL, _extreme)


@rule("max min")
def _max(func: Any, /, *args: Any, **kwargs: Any) -> Any:
    is_elementwise = isinstance(argument(args, kwargs, 1, "other"), Tensor)
    return (broadcasting if is_elementwise else _largest)(func, *args, **kwargs)


@rule("_is_all_true")
def _is_all_true(func: Any, x: Rows) -> Tensor:
    """`torch.distributions` checks its arguments with this."""
    return x.all()


@rule("histc")
def _histc(func: Any, x: Rows, bins: int = 100, min: float = 0, max: float = 0) -> Any:
    return NotImplemented if min == max else total(x, func(x.part, bins, min, max))


def added_into(func: Any, whole: Tensor, dim: int, index: Any, source: Any, **options: Any) -> Any:
    """Add rows into a tensor that every rank has, as a count of each class does."""
    lead, dim = source if type(source) is Rows else index, dim % whole.ndim
    if type(lead) is not Rows or lead.row_dim != (dim if lead.ndim > 1 else 0) or whole.dtype == torch.bool:
        return NotImplemented
    place = dim if index.ndim > 1 else 0
    if sizes_of(index)[place] != sizes_of(source)[dim]:
        return NotImplemented
    index, source = own(index, place, lead.owners), own(source, dim, lead.owners)
    lead.owners.group.operands.check(whole)
    added = total(lead, func(torch.zeros_like(whole), dim, index, source, **options))
    return whole.add_(added) if func.__name__.endswith("_") else whole + added


_scatter = along(1, ALL)


@rule("scatter_add scatter_add_")
def _scatter_add(func: Any, x: Any, dim: int, index: Tensor, src: Tensor) -> Any:
    added = NotImplemented if type(x) is Rows else added_into(func, x, dim, index, src)
    return _scatter(func, x, dim, index, src) if added is NotImplemented else added


@rule("index_add index_add_")
def _index_add(func: Any, x: Any, dim: int, index: Tensor, source: Tensor, **options: Any) -> Any:
    return (indexing.index_into if type(x) is Rows else added_into)(func, x, dim, index, source, **options)


@rule("bincount")
def _bincount(func: Any, x: Any, /, *args: Any, **kwargs: Any) -> Any:
    weights = argument(args, kwargs, 0, "weights")
    if type(x) is not Rows or not x.owners.size:
        return NotImplemented
    length = max(argument(args, kwargs, 1, "minlength", 0), int(x.max()) + 1)
    return total(x, func(x.part, own(weights, 0, x.owners), minlength=length))
