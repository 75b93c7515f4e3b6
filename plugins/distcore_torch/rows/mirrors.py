"""Gathered copies of rows that the program takes for the batch's own memory, such as ``x[0]``.

On one device they are views. So a change of the copy goes to the ranks that hold the rows, and a tensor whose
batch has changed is gathered again before it is read. NumPy's arrays are in `arrays`.
"""

import dataclasses
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from distcore import UnsupportedError
from distcore_torch import _private
from distcore_torch._private import version
from distcore_torch.rows import arrays


@dataclasses.dataclass(eq=False)
class _Source:
    """The batch that a copy was gathered from, and its version at the time."""

    rows: Any
    seen: int
    copy: Any
    """What `arrays` knows of it, if NumPy can show its memory."""


sources: "weakref.WeakSet[_Source]" = weakref.WeakSet()


def view_of(rows: Any, whole: Tensor, view: Any) -> Any:
    """Return a view of gathered rows, which from now on stays equal to the batch."""
    is_plain = type(rows.part) is Tensor and rows.part.layout is torch.strided
    copy = arrays.track(rows, whole, is_view=True) if is_plain and whole.is_cpu else None
    source = whole.untyped_storage().gathered_from = _Source(rows, version(rows.part), copy)
    sources.add(source)
    return view


def refresh(tensors: Iterable[Tensor]) -> None:
    """Gather again those views whose batch has changed."""
    with _private.unseen():
        stale = [(view, source) for view in tensors if (source := _source_of(view)) is not None]
    for view, source in stale:
        rows = source.rows
        arrays.take_back([rows])
        if version(rows.part) == source.seen:
            continue
        source.seen = version(rows.part)
        with _private.unseen():
            before = view.detach().clone()
            _whole_of(view.data, rows).copy_(
                rows.owners.group.gather(rows.part.detach(), rows.row_dim, rows.owners)
            )
            is_same = torch.allclose(before, view.detach(), 0, 0, equal_nan=True)
            if rows.part.requires_grad and (not is_same or (source.copy and source.copy.has_followed)):
                raise UnsupportedError(
                    "This is a view of some rows of a batch, such as batch[0], and they have been changed in "
                    "place since. Take the view again, so that its gradient follows the change."
                )


def write_through(view: Tensor) -> None:
    """Give a batch what was just written to a view of its rows."""
    if (source := _source_of(view)) is not None:
        rows = source.rows
        rows.part.copy_(rows.owners.take(_whole_of(view, rows), rows.row_dim))
        source.seen = version(rows.part)
        arrays.follow([rows])


def export(view: Tensor, array: Any) -> None:
    """Follow an array that shares the memory of a tensor, if that is a view of a batch."""
    if (source := _source_of(view)) is not None and source.copy is not None:
        arrays.add(source.rows, source.copy, _whole_of(view.detach(), source.rows), view.detach(), array)


def _source_of(view: Tensor) -> _Source | None:
    if not sources or view.layout is not torch.strided or _private.is_in_transform():
        return None
    return getattr(view.untyped_storage(), "gathered_from", None)


def _whole_of(view: Tensor, rows: Any) -> Tensor:
    return view.as_strided(rows.sizes(), torch.empty(rows.sizes(), device="meta").stride(), 0)
