"""Indexing. Rows that an index picks stay on the ranks that hold them, so at most the index travels."""

import operator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from distcore_torch.rows import counts
from distcore_torch.rows.aligning import leader, own, sizes_of, whole_of
from distcore_torch.rows.calls import KEEPS_NUMBERS, READS_COUNTS, found_in, rule
from distcore_torch.rows.mirrors import view_of
from distcore_torch.rows.ownership import Ownership
from distcore_torch.rows.scope import mixes_rows
from distcore_torch.rows.tensor import Rows, rows_in, without_counts
from distcore_torch.rows.total import as_total

_ALL = slice(None)


def pick(x: Rows, positions: np.ndarray, is_view: bool = False) -> Rows:
    """Return some rows of a batch."""
    mixes_rows()
    owners, places = x.owners.pick(positions)
    return Rows.of(x.part[(_ALL,) * x.row_dim + (_as_index(places, x, is_view),)], x.row_dim, owners)


def _as_index(places: np.ndarray, x: Rows, is_view: bool) -> Any:
    steps = np.unique(np.diff(places))
    if not is_view or len(steps) > 1 or (steps < 1).any():
        return torch.from_numpy(places).to(x.device)
    return slice(places[0], places[-1] + 1, int(steps.max(initial=1))) if len(places) else slice(0)


def _selection(mask: Rows) -> Ownership:
    """Return who holds the elements that a mask selects. Only their numbers travel."""
    mixes_rows()
    flat = mask.flatten()
    owners = flat.owners
    is_mine = owners.codes >> 1 == owners.group.index
    selected = np.concatenate([[0], np.cumsum(flat.part.cpu().numpy() != 0)])
    lengths = np.zeros_like(owners.lengths)
    lengths[is_mine] = np.diff(selected[np.cumsum(owners.lengths[is_mine])], prepend=0)
    return Ownership.of(owners.group, owners.codes, owners.group.reduce(torch.from_numpy(lengths)).numpy())


def _is_mask(item: Any) -> bool:
    return isinstance(item, Tensor) and item.dtype in (torch.bool, torch.uint8)


def _width(item: Any) -> int:
    """Return how many dimensions an item of an index uses up."""
    return 0 if item is None or item is ... else item.ndim if _is_mask(item) else 1


def _items(x: Tensor, index: Any) -> list[Any] | None:
    """Return an index as slices, ints, None and tensors for all dimensions, if it has no rarer kind."""
    items = []
    for item in index if isinstance(index, tuple) else (index,):
        if isinstance(item, list | range | np.ndarray):
            if not len(item) or any(isinstance(each, slice | Tensor | None) for each in item):
                return None
            item = torch.as_tensor(item, device=x.device)
        if isinstance(item, bool | tuple) or (_is_mask(item) and not item.ndim):
            return None
        is_kept = item is None or item is ... or isinstance(item, slice) or getattr(item, "ndim", 0) > 0
        if not is_kept and isinstance(item, Tensor):
            mixes_rows()
        items.append(item if is_kept else operator.index(item))
    at = next((i for i, item in enumerate(items) if item is ...), len(items))
    if (left := x.ndim - sum(map(_width, items))) < 0:
        raise IndexError(f"too many indices for tensor of dimension {x.ndim}")
    items[at : at + 1] = [_ALL] * left
    return items


def _item_for_rows(x: Rows, items: list[Any]) -> tuple[int, int]:
    """Return the place of the item that indexes the rows, and which of its own dimensions does."""
    starts = np.cumsum([0, *map(_width, items)])
    at = int(np.searchsorted(starts, x.row_dim, side="right")) - 1
    return at, x.row_dim - int(starts[at])


class _Local:
    """An index, turned into one for this rank's part.

    Attributes:
        base: What it indexes.
        owners: Of the result's rows, which are in dimension `dim` of `ndim`.
    """

    def __init__(self, base: Tensor, items: list[Any], owners: Ownership, at: int, back: int = 0) -> None:
        """The rows come from the item at a place: if a tensor, from its dimension `back` from the end."""
        self.base, self.index, self.owners = base, tuple(items), owners
        kept = [(i, item) for i, item in enumerate(items) if not isinstance(item, int)]
        tensors = [place for place, (_, item) in enumerate(kept) if isinstance(item, Tensor)]
        others = [i for i, item in kept if not isinstance(item, Tensor)]
        block = max((1 if _is_mask(kept[place][1]) else kept[place][1].ndim for place in tensors), default=0)
        # Tensors that stand together give their dimensions there, and otherwise at the front.
        start = tensors[0] if tensors and tensors[-1] - tensors[0] < len(tensors) else 0
        self.ndim = len(others) + block
        if back:
            self.dim = start + block - back
        else:
            self.dim = others.index(at) + block * (others.index(at) >= start)


def _localize(x: Any, items: list[Any], is_writing: bool) -> _Local | None:
    if type(x) is not Rows:
        return None if is_writing else _into_whole(x, items)
    at, dim = _item_for_rows(x, items)
    item, owners = items[at], x.owners
    if isinstance(item, slice):
        if item != _ALL:
            mixes_rows()
            owners, places = owners.pick(np.arange(owners.size)[item])
            items[at] = _as_index(places, x, is_view=True)
            if not isinstance(items[at], slice) and len(found_in(items, (Tensor, Rows), [])) > 1:
                return None
        others = [each if i == at else whole_of(each, x.owners) for i, each in enumerate(items)]
        local = _Local(x.part, [_ALL if i == at else each for i, each in enumerate(others)], owners, at)
        local.index = tuple(others)
        return local
    if _is_mask(item):
        if sum(isinstance(each, Tensor) for each in items) > 1:
            return None
        items[at] = own(item, dim, owners)
        return _Local(x.part, items, _selection(Rows.of(items[at], dim, owners)), at, 1)
    if isinstance(item, int) or any(map(_is_mask, items)):
        return None
    is_numbering = type(item) is Rows and item.numbers and item.numbers[0].matches(owners)
    if is_numbering and item.owners.matches(owners):
        back = item.ndim - item.row_dim
        places = torch.arange(owners.count, device=x.device).view(-1, *[1] * (back - 1))
        items[at] = places.expand(item.part.shape)
    else:
        mixes_rows()
        item = whole_of(item, x.owners)
        varying = [dim for dim, size in enumerate(item.shape) if size != 1]
        if len(varying) != 1 or ((item < -owners.size) | (item >= owners.size)).any():
            return None
        back = item.ndim - varying[0]
        owners, picked = owners.pick(item.flatten().cpu().numpy().astype(np.int64) % owners.size)
        items[at] = torch.from_numpy(picked).to(x.device).view(*item.shape[:-back], -1, *[1] * (back - 1))
    return _Local(x.part, _along(items, at, back, owners), owners, at, back)


def _along(items: list[Any], at: int, back: int, owners: Ownership) -> list[Any]:
    """Bring the other tensors of an index to the rows of the one at a place."""
    if any(rows.numbers for rows in rows_in(items)):
        mixes_rows()
    return [
        own(e, e.ndim - back, owners) if isinstance(e, Tensor) and i != at else e for i, e in enumerate(items)
    ]


def _into_whole(table: Tensor, items: list[Any]) -> _Local | None:
    lead = leader(items)
    if lead is None or any(map(_is_mask, items)):
        return None
    back = lead.ndim - lead.row_dim
    return _Local(whole_of(table, lead.owners), _along(items, -1, back, lead.owners), lead.owners, -1, back)


def _without_counts(x: Any, index: Any) -> Any:
    """``cache[:rows]`` is common, and says nothing about a batch that has so many rows."""
    items = index if isinstance(index, tuple) else (index,)
    first: Any = items[0] if items else None
    is_all = type(first) is slice and type(first.stop) in counts.KINDS and not first.start and not first.step
    if is_all and type(x) is Rows and not x.row_dim and first.stop.owners is x.owners:
        index = items = (_ALL, *items[1:])
    return without_counts(index) if found_in(items, counts.KINDS, []) else index


@rule("__getitem__", Tensor, also=[READS_COUNTS, KEEPS_NUMBERS])
def _get(func: Any, x: Any, index: Any) -> Any:
    index = _without_counts(x, index)
    if not rows_in((x, index)):
        return func(x, index)
    if (items := _items(x, index)) is None:
        return NotImplemented
    if type(x) is Rows:
        at, _ = _item_for_rows(x, items)
        if isinstance(items[at], int):
            return _one_row(x, items, at)
    if (local := _localize(x, items, is_writing=False)) is None:
        return NotImplemented
    result = Rows.of(local.base[local.index], local.dim, local.owners)
    if type(x) is Rows and x.numbers:
        result.numbers = x.numbers
    return result


def _one_row(x: Rows, items: list[Any], at: int) -> Tensor:
    row = range(x.owners.size)[items[at]]
    rows = pick(x, np.array([row]), is_view=True)
    whole = rows.whole()
    picked = whole[tuple(0 if i == at else whole_of(item, x.owners) for i, item in enumerate(items))]
    return as_total(view_of(rows, whole, picked))


@rule("__setitem__", Tensor, also=[READS_COUNTS, KEEPS_NUMBERS])
def _set(func: Any, x: Any, index: Any, value: Any, *, accumulate: bool = False) -> Any:
    index, value = _without_counts(x, index), without_counts(value) if type(value) in counts.KINDS else value
    if type(x) is not Rows or (items := _items(x, index)) is None:
        return NotImplemented
    if x.numbers or getattr(value, "numbers", None):
        mixes_rows()
        (x.numbers or []).clear()
    at, dim = _item_for_rows(x, items)
    tensors = sum(isinstance(item, Tensor) for item in items)
    is_scalar = not isinstance(value, Tensor) or (type(value) is not Rows and value.numel() == 1)
    if _is_mask(items[at]) and tensors == 1 and is_scalar and not accumulate:
        items[at] = own(items[at], dim, x.owners)
        return func(x.part, tuple(items), whole_of(value, x.owners))
    if isinstance(items[at], int):
        rows = pick(x, np.array([range(x.owners.size)[items[at]]]), is_view=True)
        # The ranks without the row write to a spare one, so that all record the same graph.
        spare = rows.part.new_zeros(rows.sizes()).narrow(x.row_dim, 0, 1 - rows.owners.count)
        row = torch.cat([rows.part, spare], x.row_dim)
        row[tuple(0 if i == at else whole_of(e, x.owners) for i, e in enumerate(items))] = whole_of(
            value, x.owners
        )
        rows.part.copy_(row.narrow(x.row_dim, 0, rows.owners.count))
        return None
    if (local := _localize(x, items, is_writing=True)) is None:
        return NotImplemented
    if isinstance(value, Tensor):
        value = own(value, local.dim - (local.ndim - value.ndim), local.owners)
    if accumulate:
        local.base.index_put_(local.index[:tensors], value, accumulate=True)
    else:
        local.base[local.index] = value
    return None


@rule("index_put index_put_")
def _index_put(func: Any, x: Any, indices: Any, values: Tensor, accumulate: bool = False) -> Any:
    target = x if func.__name__.endswith("_") else x.clone()
    done = _set(Tensor.__setitem__, target, tuple(indices), values, accumulate=accumulate)
    return done if done is NotImplemented else target


@rule("index_copy index_copy_")
def index_into(func: Any, x: Any, dim: int, index: Tensor, source: Tensor, **kwargs: Any) -> Any:
    """The rule for writing slices into a batch."""
    if type(x) is not Rows or index.ndim != 1:
        return NotImplemented
    index, owners = whole_of(index, x.owners), x.owners
    if dim % x.ndim == x.row_dim:
        if ((index < 0) | (index >= owners.size)).any():
            return NotImplemented
        mixes_rows()
        owners, places = owners.pick(index.cpu().numpy().astype(np.int64))
        index = torch.from_numpy(places).to(index.device)
    return x.like(func(x.part, dim, index, own(source, x.row_dim, owners), **kwargs))


@rule("masked_select")
def _masked_select(func: Any, x: Any, mask: Tensor) -> Any:
    x, mask = torch.broadcast_tensors(x, mask)
    return x[mask] if type(x) is Rows else NotImplemented


@rule("masked_scatter masked_scatter_")
def _masked_scatter(func: Any, x: Any, mask: Tensor, source: Tensor) -> Any:
    if type(x) is not Rows or list(torch.broadcast_shapes(x.sizes(), sizes_of(mask))) != x.sizes():
        return NotImplemented
    mine = own(mask, x.row_dim - (x.ndim - mask.ndim), x.owners).expand_as(x.part)
    owners = _selection(x.like(mine))
    return x.like(func(x.part, mine, own(source.flatten()[: owners.size], 0, owners)))


@rule("nonzero argwhere")
def _nonzero(func: Any, x: Rows, /, **kwargs: Any) -> Any:
    """Every rank needs the positions to index with, and a mask is small."""
    return as_total(func(x.like(x.part != 0).whole(), **kwargs))
