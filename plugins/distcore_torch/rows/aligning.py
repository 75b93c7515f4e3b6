"""Bringing the arguments of a call to one rank's rows."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from distcore_torch.rows import leaves, streams
from distcore_torch.rows.calls import map_nested
from distcore_torch.rows.ownership import Ownership
from distcore_torch.rows.scope import mixes_rows
from distcore_torch.rows.tensor import Rows, rows_in


def sizes_of(tensor: Any) -> Sequence[int]:
    """Return any tensor's whole shape in plain numbers."""
    return tensor.sizes() if type(tensor) is Rows else tensor.shape


def leader(values: Any) -> Rows | None:
    """Return the batch whose rows a call should leave where they are: the largest."""
    batches = [rows for rows in rows_in(values) if rows.owners.size != 1]
    if len(batches) < 2:
        return batches[0] if batches else None
    return max(batches, key=lambda rows: torch.Size(rows.sizes()).numel())


def whole_of(value: Any, owners: Ownership, unchecked: bool = False) -> Any:
    """Return a value as every rank needs it to compute on its own rows."""
    if type(value) is Rows:
        return value.whole()
    if isinstance(value, Tensor):
        leaves.adopt(value, owners.group)
        if not unchecked:
            owners.group.operands.check(value)
    return value


def own(value: Any, dim: int, owners: Ownership) -> Any:
    """Return what goes with this rank's rows of a value that has them in a dimension, or is broadcast there.

    A negative dimension is one that the value lacks. A tensor with as many rows as this rank holds, which one
    device would refuse, is taken for those rows.
    """
    is_gathered = False
    if type(value) is Rows:
        if value.row_dim == dim and value.owners.matches(owners):
            return value.part
        value, is_gathered = value.whole(), True
    elif not isinstance(value, Tensor):
        return value
    size = value.shape[dim] if 0 <= dim < value.ndim else None
    unchecked = is_gathered or size in owners.counts  # It may have some rank's own rows.
    if size is None or (size == 1 and owners.size != 1):
        return whole_of(value, owners, unchecked)
    mixes_rows()
    if size == owners.size:
        return owners.take(whole_of(value, owners, unchecked), dim)
    if size != owners.count:
        raise RuntimeError(
            f"The size of a batch ({owners.size}) must match the size of the other tensor ({size}) at "
            f"dimension {dim}."
        )
    return value


def on_parts(func: Any, args: Any, kwargs: dict[str, Any], lead: Rows, place: Callable[[Any], int]) -> Any:
    """Call a function on this rank's rows. `place` gives the dimension in which a tensor has them."""
    owners = lead.owners

    def convert(value: Any) -> Any:
        return own(value, place(value), owners) if isinstance(value, Tensor) else value

    return run(func, map_nested(convert, args), map_nested(convert, kwargs), owners)


def run(func: Any, args: Any, kwargs: dict[str, Any], owners: Ownership) -> Any:
    """Call a function whose arguments are this rank's already, with the draws of its rows."""
    if func not in streams.DRAWS or not streams.may_draw(func, args, kwargs):
        return func(*args, **kwargs)
    with streams.for_rows(owners.group.index):
        return func(*args, **kwargs)


def results(result: Any, lead: Rows, dim: int, args: Any = ()) -> Any:
    """Return a call's results as batches. One that it was given and returns stays the same object."""
    if isinstance(result, Tensor):
        if args and type(args[0]) is Rows and args[0].part is result:
            return args[0]
        return lead.like(result, dim)
    return map_nested(lambda each: lead.like(each, dim) if isinstance(each, Tensor) else each, result)
