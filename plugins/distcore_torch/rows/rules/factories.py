"""Functions that make a tensor. Given a batch's number of rows as a size, they make only this rank's."""

from typing import Any

import torch
from torch import Tensor

from distcore_torch.rows import leaves
from distcore_torch.rows.aligning import run
from distcore_torch.rows.rules.elementwise import broadcasting
from distcore_torch.rows.rules.shapes import counted, plain_sizes, size_list
from distcore_torch.rows.tensor import READS_COUNTS, Rows, on_whole, part_of, rows_in, rule, without_counts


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


@rule("zeros ones empty rand randn full", torch)
@rule("new_zeros new_ones new_empty new_full", Tensor)
def _of_shape(func: Any, /, *args: Any, **kwargs: Any) -> Any:
    like, args = ((part_of(args[0]),), args[1:]) if func.__name__.startswith("new_") else ((), args)
    shape, value = (args[:1], args[1:]) if func.__name__.endswith("full") else (args, ())
    return _made(func, like, size_list(shape, kwargs), value, kwargs)


@rule("new new_tensor", Tensor)
def _new(func: Any, like: Any, /, *args: Any, **kwargs: Any) -> Any:
    return on_whole(func, part_of(like), *args, **kwargs)


@rule("randint normal", torch)
def _drawn(func: Any, /, *args: Any, **kwargs: Any) -> Any:
    if "size" in kwargs:
        return NotImplemented if len(args) != 2 else _made(func, args, list(kwargs["size"]), (), kwargs)
    if args and isinstance(args[-1], tuple | list):
        return _made(func, args[:-1], list(args[-1]), (), kwargs)
    return broadcasting(func, *args, **kwargs)


@rule("arange", torch)
def _arange(func: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Models number their rows to index them with, which a rank can do with its own."""
    if counted(args) != [len(args) - 1] or args[:-1] not in ((), (0,)) or set(kwargs) & {"step", "end"}:
        return NotImplemented
    owners = args[-1].owners
    like = func(0, **kwargs)
    rows = Rows.of(torch.from_numpy(owners.positions()).to(like), 0, owners)
    rows.numbers = [owners]
    return rows


READS_COUNTS.update((_of_shape, _drawn, _arange))
