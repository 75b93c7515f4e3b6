"""Functions that work along some dimensions, and treat each position in the others alone."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from distcore_torch.rows.aligning import leader, on_parts, own, results, sizes_of, whole_of
from distcore_torch.rows.calls import Rule, argument, changed_by, map_nested, rule
from distcore_torch.rows.ownership import Ownership, merged
from distcore_torch.rows.rules.collectives import among_pieces
from distcore_torch.rows.rules.indexing import pick
from distcore_torch.rows.scope import mixes_rows
from distcore_torch.rows.tensor import Rows, rows_in

ALL: Any = None
"""The default of a function that works along all dimensions."""


def dims_of(x: Tensor, dims: Any) -> list[int]:
    """Return the dimensions that an argument names, counted from the front. None names all."""
    listed = dims if isinstance(dims, tuple | list) else [dims]
    if dims is None or not listed:
        return list(range(x.ndim))
    if any(not -x.ndim <= int(dim) < x.ndim for dim in listed):
        raise IndexError(f"Dimension out of range (expected {-x.ndim} to {x.ndim - 1}, but got {dims})")
    return [int(dim) % x.ndim for dim in listed]


def along(position: int, default: Any, across: Rule | None = None, aligned: bool = True) -> Rule:
    """Return the rule for a function whose dimensions are the argument at a position.

    Args:
        across: Takes the function, the batch, the dimensions and the arguments, if the rows are among them.
        aligned: Whether other tensors have the same dimensions. If not, every rank needs them whole.
    """

    def run(func: Any, /, *args: Any, **kwargs: Any) -> Any:
        first = args[0] if args else None
        is_free = aligned and changed_by(func, args, kwargs) is None
        lead = leader((args, kwargs)) if is_free and type(first) is not Rows else first
        if type(lead) is not Rows or kwargs.get("generator"):
            return NotImplemented
        asked = argument(args, kwargs, position, "dim dims axis dimension", default)
        dims = dims_of(lead, None if isinstance(asked, bool) else asked)
        if lead.row_dim in dims:
            return across(func, lead, dims, args, kwargs) if across and lead is first else NotImplemented
        if aligned and not _same_rows(lead, args, kwargs):
            return NotImplemented

        def place(tensor: Tensor) -> int:
            return lead.row_dim if tensor is lead or (aligned and tensor.ndim == lead.ndim) else -1

        result = on_parts(func, args, kwargs, lead, place)
        shown = result if isinstance(result, Tensor) else result[0] if result else lead
        dropped = sum(dim < lead.row_dim for dim in dims) if shown.ndim < lead.ndim else 0
        return results(result, lead, lead.row_dim - dropped, args)

    return run


def _same_rows(lead: Rows, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """An index may be smaller than what it indexes, and is then not broadcast."""
    tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor) and value.ndim]
    return all(t.ndim == lead.ndim and sizes_of(t)[lead.row_dim] == lead.owners.size for t in tensors)


def _moving_rows(func: Any, x: Rows, dims: list[int], args: Any, kwargs: dict[str, Any]) -> Any:
    """Learn which rows a function picks from a stand-in that numbers them, and leave each where it is."""
    flattens = (
        func.__name__ in ("roll", "repeat_interleave") and argument(args, kwargs, 2, "dim dims") is None
    )
    if len(dims) != 1 or (flattens and x.ndim > 1):
        return NotImplemented
    shape = [x.owners.size if dim == x.row_dim else 1 for dim in range(x.ndim)]

    def on_host(value: Any) -> Any:
        return whole_of(value, x.owners).cpu() if isinstance(value, Tensor) else value

    numbers = torch.arange(x.owners.size, device="cpu").view(shape)
    picked = func(numbers, *map_nested(on_host, args[1:]), **map_nested(on_host, kwargs))
    if func.__name__ in ("select", "unbind"):
        return NotImplemented if func.__name__ == "unbind" else x[(slice(None),) * x.row_dim + (int(picked),)]
    is_view = func.__name__ not in ("roll", "flip", "index_select", "repeat_interleave")
    return map_nested(lambda rows: pick(x, rows.flatten().numpy(), is_view), picked)


def _interleaved(func: Any, x: Rows, dims: list[int], args: Any, kwargs: dict[str, Any]) -> Any:
    times = argument(args, kwargs, 1, "repeats")
    if type(times) is not int or len(dims) != 1:
        return _moving_rows(func, x, dims, args, kwargs)
    return Rows.of(func(x.part, times, x.row_dim), x.row_dim, merged(x.owners, 1, times))


rule("softmax log_softmax softmin", torch, Tensor, functional, torch.special)(along(1, ALL))
rule("cumsum cumsum_ cumprod cummax cummin logcumsumexp argmax argmin median nanmedian")(along(1, ALL))
rule("sort argsort mode")(along(1, -1))
rule("topk kthvalue diff")(along(2, -1))
rule("take_along_dim quantile")(along(2, ALL))
rule("gather scatter scatter_ scatter_reduce scatter_reduce_")(along(1, ALL))
rule("cross", torch, Tensor)(along(2, ALL))
rule("cross", torch.linalg)(along(2, -1))
rule("index_fill index_fill_")(along(1, ALL, aligned=False))
rule("glu", functional)(along(1, -1))
rule("normalize", functional)(along(2, 1))
rule("gumbel_softmax", functional)(along(4, -1))
rule("multinomial _sample_dirichlet")(along(9, -1))
rule("fft ifft rfft irfft hfft ihfft", torch.fft)(along(2, -1))
rule("fft2 ifft2 rfft2 irfft2", torch.fft)(along(2, (-2, -1)))
rule("fftn ifftn rfftn irfftn", torch.fft)(along(2, ALL))
rule("fftshift ifftshift", torch.fft)(along(1, ALL))
rule("unfold", Tensor)(along(1, ALL))

rule("narrow select index_select")(along(1, ALL, _moving_rows, aligned=False))
rule("unbind")(along(1, 0))
rule("chunk split split_with_sizes tensor_split")(along(2, 0, _moving_rows, aligned=False))
rule("roll")(along(2, ALL, _moving_rows))
rule("repeat_interleave")(along(2, ALL, _interleaved, aligned=False))


@rule("flip")
def _flip(func: Any, x: Any, /, *dims: Any, **kwargs: Any) -> Any:
    listed = argument(dims, kwargs, 0, "dims")
    return along(1, ALL, _moving_rows)(func, x, listed if isinstance(listed, tuple | list) else dims)


@rule("cat concat concatenate", torch)
def _cat(func: Any, /, *args: Any, **kwargs: Any) -> Any:
    tensors = [t for t in argument(args, kwargs, 0, "tensors") if type(t) is Rows or t.shape != (0,)]
    if not rows_in(pieces := among_pieces(tensors)):
        return func(pieces, argument(args, kwargs, 1, "dim axis", 0))
    if (lead := leader(tensors)) is None:
        return NotImplemented
    (dim,) = dims_of(lead, argument(args, kwargs, 1, "dim axis", 0))
    if dim != lead.row_dim:
        if not _same_rows(lead, tensors, {}) and not _own_rows(lead, tensors):
            return NotImplemented
        return lead.like(func([own(tensor, lead.row_dim, lead.owners) for tensor in tensors], dim))
    mixes_rows()
    group = lead.owners.group
    shares = [
        t.owners
        if type(t) is Rows and t.row_dim == dim and t.owners.group is group
        else Ownership.even(group, sizes_of(t)[dim])
        for t in tensors
    ]
    part = func([own(tensor, dim, share) for tensor, share in zip(tensors, shares, strict=True)], dim)
    return Rows.of(part, dim, Ownership.joined(shares))


def _own_rows(lead: Rows, tensors: Sequence[Tensor]) -> bool:
    """Whether the ordinary tensors have this rank's number of rows, and so count as its own."""
    plain = [tensor for tensor in tensors if type(tensor) is not Rows]
    return bool(plain) and all(
        t.ndim == lead.ndim and t.shape[lead.row_dim] == lead.owners.count for t in plain
    )


@rule("stack", torch)
def _stack(func: Any, /, *args: Any, **kwargs: Any) -> Any:
    tensors = list(argument(args, kwargs, 0, "tensors"))
    lead = leader(tensors)
    if lead is None or not (_same_rows(lead, tensors, {}) or _own_rows(lead, tensors)):
        return NotImplemented
    dim = argument(args, kwargs, 1, "dim axis", 0)
    part = func([own(tensor, lead.row_dim, lead.owners) for tensor in tensors], dim)
    return lead.like(part, lead.row_dim + (dim % part.ndim <= lead.row_dim))


@rule("hstack vstack", torch)
def _side_by_side(func: Any, tensors: Sequence[Tensor]) -> Any:
    if min(tensor.ndim for tensor in tensors) < 2:
        return NotImplemented
    return _cat(torch.cat, tensors, int(func is torch.hstack))


@rule("diagonal")
def _diagonal(func: Any, x: Rows, /, *args: Any, **kwargs: Any) -> Any:
    dims = dims_of(x, (argument(args, kwargs, 1, "dim1", 0), argument(args, kwargs, 2, "dim2", 1)))
    if x.row_dim in dims:
        return NotImplemented
    return x.like(func(x.part, *args, **kwargs), x.row_dim - sum(dim < x.row_dim for dim in dims))


@rule("cosine_similarity", functional)
def _cosine_similarity(func: Any, /, *args: Any, **kwargs: Any) -> Any:
    pair = torch.broadcast_tensors(argument(args, kwargs, 0, "x1"), argument(args, kwargs, 1, "x2"))
    dim, eps = argument(args, kwargs, 2, "dim", 1), argument(args, kwargs, 3, "eps", 1e-8)
    return along(2, 1)(func, *pair, dim, eps)
