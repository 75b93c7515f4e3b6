"""Functions that rearrange dimensions, and so move the one with the rows, or make a tensor of a shape."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from distcore import UnsupportedError
from distcore_torch.rows import counts, leaves
from distcore_torch.rows.aligning import own, run, sizes_of, whole_of
from distcore_torch.rows.calls import KEEPS_NUMBERS, READS_COUNTS, argument, rule
from distcore_torch.rows.ownership import Ownership, merged, unmerged
from distcore_torch.rows.rules.elementwise import broadcasting
from distcore_torch.rows.scope import mixes_rows
from distcore_torch.rows.tensor import Rows, on_whole, part_of, rows_in, without_counts


def size_list(args: Sequence[Any], kwargs: dict[str, Any], names: str = "size shape") -> list[Any]:
    """Return a shape that comes as several arguments or as one."""
    first = argument(args, kwargs, 0, names, ())
    return list(first if isinstance(first, tuple | list) else args or [first])


def counted(shape: Sequence[Any]) -> list[int]:
    """Return the dimensions whose size is a number of rows."""
    return [dim for dim, size in enumerate(shape) if type(size) in counts.KINDS]


def plain_sizes(shape: Sequence[Any]) -> list[int]:
    """Return a shape in plain numbers."""
    return [int(counts.number(size)) for size in shape]


def view(x: Rows, part: Tensor, dim: int, owners: Ownership | None = None) -> Rows:
    """Return a batch with the values of another, in another arrangement."""
    if part is x.part:  # The call worked in place, or changed nothing.
        x.row_dim = dim
        return x
    rows = Rows.of(part, dim, owners or x.owners)
    rows.numbers = x.numbers
    return rows


_rearranging = functools.partial(rule, also=(READS_COUNTS, KEEPS_NUMBERS))


@_rearranging("transpose transpose_ swapaxes swapdims permute movedim moveaxis t t_ T mT H mH adjoint")
@rule("unsqueeze unsqueeze_ atleast_1d")
def _reordered(func: Any, x: Any, /, *args: Any, **kwargs: Any) -> Any:
    if type(x) is not Rows or counted(args) or any(isinstance(arg, Tensor) for arg in args):
        return NotImplemented
    marker = torch.empty([2 if dim == x.row_dim else 1 for dim in range(x.ndim)], device="meta")
    dim = func(marker, *args, **kwargs).shape.index(2)
    return view(x, func(x.part, *args, **kwargs), dim)


@_rearranging("squeeze squeeze_")
def _squeeze(func: Any, x: Rows, /, *args: Any, **kwargs: Any) -> Any:
    asked = size_list(args, kwargs, "dim axis") if args or kwargs else range(x.ndim)
    sizes = x.sizes()
    dims = [dim % x.ndim for dim in asked if sizes[dim] == 1]
    if x.row_dim in dims:
        return NotImplemented
    if 1 in x.owners.counts and any(dim % x.ndim == x.row_dim for dim in asked):
        mixes_rows()
    return view(x, func(x.part, dims), x.row_dim - sum(dim < x.row_dim for dim in dims))


def reshaped(x: Rows, asked: Sequence[Any]) -> Any:
    """Reshape a batch, if each rank's values are then whole slices of one dimension."""
    old, shape = x.sizes(), plain_sizes(asked)
    if shape.count(-1) == 1 and (others := -math.prod(shape)) > 0:
        shape[shape.index(-1)] = math.prod(old) // others
    if math.prod(shape) != math.prod(old) or min(shape, default=0) < 0:
        raise RuntimeError(f"shape '{plain_sizes(asked)}' is invalid for input of size {math.prod(old)}")
    before, after = math.prod(old[: x.row_dim]), math.prod(old[x.row_dim + 1 :])
    named = counted(asked)
    for dim in (*named, *range(len(shape))):
        outer, inner = math.prod(shape[:dim]), math.prod(shape[dim + 1 :])
        if (outer, inner, shape[dim]) == (before, after, x.owners.size):
            owners = x.owners
        elif shape[dim] < 2 or not before * after:
            continue
        else:
            same_outer, same_inner = math.gcd(before, outer), math.gcd(after, inner)
            joined = merged(x.owners, before // same_outer, after // same_inner)
            if (found := unmerged(joined, outer // same_outer, inner // same_inner)) is None:
                continue
            owners = found
        if not (named == [dim] and asked[dim].owners.counts == owners.counts if named else asked[dim] == -1):
            mixes_rows()
        return view(x, x.part.reshape(*shape[:dim], owners.count, *shape[dim + 1 :]), dim, owners)
    return NotImplemented


@_rearranging("view reshape")
def _reshape(func: Any, x: Any, /, *args: Any, **kwargs: Any) -> Any:
    if type(x) is not Rows:
        return NotImplemented
    if isinstance(dtype := argument(args, kwargs, 0, "dtype"), torch.dtype):
        is_safe = x.row_dim < x.ndim - 1 or dtype.itemsize == x.dtype.itemsize
        return x.like(x.part.view(dtype)) if is_safe else NotImplemented
    return reshaped(x, size_list(args, kwargs))


@_rearranging("view_as reshape_as", Tensor)
def _reshape_as(func: Any, x: Any, other: Tensor) -> Any:
    return reshaped(x, other.shape) if type(x) is Rows else on_whole(Tensor.reshape, x, other.shape)


@_rearranging("flatten ravel")
def _flatten(func: Any, x: Rows, /, *args: Any, **kwargs: Any) -> Any:
    start = argument(args, kwargs, 0, "start_dim", 0) % x.ndim
    end = argument(args, kwargs, 1, "end_dim", -1) % x.ndim
    part, sizes, dim = func(x.part, *args, **kwargs), x.sizes(), x.row_dim
    if not start <= dim <= end:
        return view(x, part, dim if dim < start else dim - (end - start))
    return view(
        x, part, start, merged(x.owners, math.prod(sizes[start:dim]), math.prod(sizes[dim + 1 : end + 1]))
    )


@_rearranging("unflatten")
def _unflatten(func: Any, x: Any, /, *args: Any, **kwargs: Any) -> Any:
    if type(x) is not Rows:
        return NotImplemented
    dim, shape = argument(args, kwargs, 0, "dim") % x.ndim, x.shape
    return reshaped(x, [*shape[:dim], *argument(args, kwargs, 1, "sizes"), *shape[dim + 1 :]])


@_rearranging("expand broadcast_to")
def _expand(func: Any, x: Any, /, *args: Any, **kwargs: Any) -> Any:
    asked = size_list(args, kwargs)
    shape, named, added = plain_sizes(asked), counted(asked), len(asked) - x.ndim
    if type(x) is Rows and x.owners.size != 1:
        dim, owners = x.row_dim + added, x.owners
        if shape[dim] not in (-1, owners.size):
            return NotImplemented
        if not (named == [dim] and asked[dim].owners.counts == owners.counts if named else shape[dim] == -1):
            mixes_rows()
        return view(x, x.part.expand(*shape[:dim], -1, *shape[dim + 1 :]), dim)
    if len(named) != 1:
        return NotImplemented
    dim, owners = named[0], asked[named[0]].owners
    shape[dim] = owners.count
    return Rows.of(own(x, dim - added, owners).expand(shape), dim, owners)


@_rearranging("expand_as", Tensor)
def _expand_as(func: Any, x: Any, other: Tensor) -> Any:
    expanded = _expand(Tensor.expand, x, other.shape)
    return on_whole(Tensor.expand, x, sizes_of(other)) if expanded is NotImplemented else expanded


@rule("repeat tile", also=[READS_COUNTS])
def _repeat(func: Any, x: Any, /, *args: Any, **kwargs: Any) -> Any:
    asked = size_list(args, kwargs, "repeats dims")
    if func.__name__ == "tile":
        asked = [1] * (x.ndim - len(asked)) + asked
    times, named, added = plain_sizes(asked), counted(asked), len(asked) - x.ndim
    if type(x) is Rows:
        if named:
            mixes_rows()
        dim = x.row_dim + added
        return Rows.of(x.part.repeat(times), dim, merged(x.owners, times[dim], 1))
    if len(named) != 1:
        return NotImplemented
    dim, owners = named[0], asked[named[0]].owners
    times[dim] = owners.count
    inner = x.shape[dim - added] if dim >= added else 1
    return Rows.of(whole_of(x, owners).repeat(times), dim, merged(owners, 1, inner))


@rule("as_strided", also=[READS_COUNTS])
def _as_strided(func: Any, x: Any, /, *args: Any, **kwargs: Any) -> Any:
    if type(x) is not Rows:
        return NotImplemented
    asked, strides = argument(args, kwargs, 0, "size"), argument(args, kwargs, 1, "stride")
    shape, offset = plain_sizes(asked), argument(args, kwargs, 2, "storage_offset")
    reach = sum((size - 1) * stride for size, stride in zip(shape[1:], strides[1:], strict=True))
    is_outermost = x.stride() == x.part.stride() and not x.row_dim and offset is None
    if is_outermost and (shape[0], strides[0]) == (x.owners.size, x.part.stride(0)) and reach < strides[0]:
        if counted(asked) != [0]:
            mixes_rows()
        return x.like(func(x.part, [x.owners.count, *shape[1:]], strides))
    if x.stride() != torch.empty(x.sizes(), device="meta").stride():
        raise UnsupportedError(
            "as_strided across the rows of a batch needs a contiguous one. Call contiguous()."
        )
    return NotImplemented


# Given a batch's number of rows as a size, a factory makes only this rank's


def _made(func: Any, before: Any, asked: list[Any], after: Any, kwargs: dict[str, Any]) -> Any:
    """Call a factory whose shape stands between other arguments."""
    kwargs = {name: value for name, value in kwargs.items() if name != "size"}
    named, shape = counted(asked), plain_sizes(asked)
    if counted([*before, *after, *kwargs.values()]):
        before, after, kwargs = without_counts((before, after, kwargs))
    if len(named) != 1 or kwargs.get("generator") or rows_in((before, after, kwargs)):
        return (
            on_whole(func, *before, shape, *after, **kwargs)
            if named
            else func(*before, shape, *after, **kwargs)
        )
    dim, owners = named[0], asked[named[0]].owners
    shape[dim] = owners.count
    part = run(func, (*before, shape, *after), kwargs, owners)
    leaves.scale_gradient(part, owners.group)
    return Rows.of(part, dim, owners)


@rule("zeros ones empty rand randn full", torch, also=[READS_COUNTS])
@rule("new_zeros new_ones new_empty new_full", Tensor)
def _of_shape(func: Any, /, *args: Any, **kwargs: Any) -> Any:
    like, args = ((part_of(args[0]),), args[1:]) if func.__name__.startswith("new_") else ((), args)
    shape, value = (args[:1], args[1:]) if func.__name__.endswith("full") else (args, ())
    return _made(func, like, size_list(shape, kwargs), value, kwargs)


@rule("new new_tensor", Tensor)
def _new(func: Any, like: Any, /, *args: Any, **kwargs: Any) -> Any:
    return on_whole(func, part_of(like), *args, **kwargs)


@rule("randint normal", torch, also=[READS_COUNTS])
def _drawn(func: Any, /, *args: Any, **kwargs: Any) -> Any:
    if "size" in kwargs:
        return NotImplemented if len(args) != 2 else _made(func, args, list(kwargs["size"]), (), kwargs)
    if args and isinstance(args[-1], tuple | list):
        return _made(func, args[:-1], list(args[-1]), (), kwargs)
    return broadcasting(func, *args, **kwargs)


@rule("arange", torch, also=[READS_COUNTS])
def _arange(func: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Models number their rows to index them with, which a rank can do with its own."""
    if counted(args) != [len(args) - 1] or args[:-1] not in ((), (0,)) or set(kwargs) & {"step", "end"}:
        return NotImplemented
    owners = args[-1].owners
    like = func(0, **kwargs)
    rows = Rows.of(torch.from_numpy(owners.positions()).to(like), 0, owners)
    rows.numbers = [owners]
    return rows
