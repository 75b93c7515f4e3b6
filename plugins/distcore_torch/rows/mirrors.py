"""Gathered copies of rows that the program takes for the batch's own memory, such as ``x[0]``.

On one device they are views. So a change of the copy goes to the ranks that hold the rows, and a tensor whose
batch has changed is gathered again before it is read.
"""

import collections
import dataclasses
import weakref
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from distcore.errors import UnsupportedError
from distcore_torch._private import version
from distcore_torch.rows import _private


@dataclasses.dataclass(eq=False)
class _Source:
    """The batch that a copy was gathered from, and its version at the time."""

    rows: Any
    seen: int


@dataclasses.dataclass(eq=False)
class _Export:
    """An array that the program may write to. It does not keep the batch's memory alive."""

    array: "weakref.ref[np.ndarray]"
    whole: Tensor
    memory: "weakref.ref[Any]"
    geometry: tuple[Any, ...]
    place: tuple[Any, int]
    own: Tensor
    """This rank's rows of the array, as they were last seen."""


sources: "weakref.WeakSet[_Source]" = weakref.WeakSet()
exports: collections.deque[_Export] = collections.deque(maxlen=8)
"""Only the latest, since a loop that collects its results must not get slower with each."""


def view_of(rows: Any, whole: Tensor, view: Any) -> Any:
    """Return a view of gathered rows, which from now on stays equal to the batch."""
    source = whole.untyped_storage().gathered_from = _Source(rows, _version(rows.part))
    sources.add(source)
    return view


def refresh(tensors: Iterable[Tensor]) -> None:
    """Gather again those views whose batch has changed."""
    with _private.unseen():
        stale = [(view, source) for view in tensors if (source := _source_of(view)) is not None]
    for view, source in stale:
        rows = source.rows
        if _version(rows.part) == source.seen:
            continue
        source.seen = _version(rows.part)
        with _private.unseen():
            before = view.detach().clone()
            _whole_of(view.data, rows).copy_(rows.owners.group.gather(rows.part.detach(), *_place(rows)))
            if rows.part.requires_grad and not torch.allclose(before, view.detach(), 0, 0, equal_nan=True):
                raise UnsupportedError(
                    "This is a view of some rows of a batch, such as batch[0], and they have been changed in "
                    "place since. Take the view again, so that its gradient follows the change."
                )


def write_through(view: Tensor) -> None:
    """Give a batch what was just written to a view of its rows."""
    if (source := _source_of(view)) is not None:
        rows = source.rows
        rows.part.copy_(rows.owners.take(_whole_of(view, rows), rows.row_dim))
        source.seen = _version(rows.part)


def export(rows: Any, whole: Tensor, array: np.ndarray) -> None:
    """Follow an array that shares the memory of gathered rows."""
    part = rows.part
    if not part.is_inference():
        geometry = part.storage_offset(), part.shape, part.stride()
        memory, place = weakref.ref(part.untyped_storage()), (rows.owners, rows.row_dim)
        own = rows.owners.take(whole, rows.row_dim).clone()
        exports.append(_Export(weakref.ref(array), whole, memory, geometry, place, own))


def take_back() -> None:
    """Give batches what the program has written to their arrays. Each rank needs only its own copy."""
    with _private.unseen():
        for each in list(exports):
            if (memory := each.memory()) is not None:
                owners, dim = each.place
                own = owners.take(each.whole, dim)
                if (changed := (own != each.own) & ~(own.isnan() & each.own.isnan())).any():
                    part = own.new_empty(0).set_(memory, *each.geometry)
                    part.copy_(torch.where(changed, own, part))
                    each.own = own.clone()
            if memory is None or each.array() is None:
                exports.remove(each)


def _place(rows: Any) -> tuple[int, Any]:
    return rows.row_dim, rows.owners


def _source_of(view: Tensor) -> _Source | None:
    if not sources or view.layout is not torch.strided or _private.is_in_transform():
        return None
    return getattr(view.untyped_storage(), "gathered_from", None)


def _whole_of(view: Tensor, rows: Any) -> Tensor:
    return view.as_strided(rows.sizes(), torch.empty(rows.sizes(), device="meta").stride(), 0)


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else version(tensor)
