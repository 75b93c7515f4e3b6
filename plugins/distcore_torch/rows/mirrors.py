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
from distcore_torch._private import version
from distcore_torch.rows import _private, arrays


@dataclasses.dataclass(eq=False)
class _Source:
    """The batch that a copy was gathered from, and its version at the time."""

    rows: Any
    seen: int


sources: "weakref.WeakSet[_Source]" = weakref.WeakSet()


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
        arrays.take_back([rows])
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
        arrays.follow([rows])


def export(view: Tensor, array: Any) -> None:
    """Follow an array that shares the memory of a tensor, if that is a view of a batch."""
    if (source := _source_of(view)) is not None:
        arrays.add_view(source.rows, _whole_of(view.detach(), source.rows), view.detach(), array)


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
