"""NumPy arrays of a batch, which on one device share its memory.

Here an array is a gathered copy. What the program writes to it goes to the batch before that is used again,
and a batch that changes in place is gathered into its arrays again.
"""

import dataclasses
import weakref
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from distcore import UnsupportedError
from distcore_torch.rows import _private

_FEWEST_PRUNED = 64


class _Copy:
    """The gathered rows behind one array. It keeps neither the array nor the batch's memory alive."""

    def __init__(self, rows: Any, whole: Tensor, array: np.ndarray, view: Tensor | None = None) -> None:
        """The array shows all of `whole`, or else a `view` of it."""
        self.array, self.whole, self.view = weakref.ref(array), whole, view
        self.owners, self.dim = rows.owners, rows.row_dim
        self.layout = _layout_of(rows)
        self.start, self.end = _span(rows.part)
        self.seen = self.own().clone()
        """This rank's rows of the array, when they last equalled the batch's."""

    def own(self) -> Tensor:
        return self.owners.take(self.whole, self.dim)

    def part(self, memory: Any) -> Tensor:
        return self.whole.new_empty(0).set_(memory, *self.layout[:3])

    def take_back(self, memory: Any) -> bool:
        """Give the batch what was written to the array, if anything. A rank needs only its own copy."""
        changed = _differ(own := self.own(), self.seen)
        if has_changed := bool(changed.any()):
            part = self.part(memory)
            part.copy_(torch.where(changed, own, part))
            self.seen = own.clone()
        return has_changed

    def is_stale(self, memory: Any) -> bool:
        """Whether the array differs from this rank's rows of the batch."""
        stale = _differ(self.own(), self.part(memory))
        if self.view is not None and stale.any():
            shown = torch.zeros_like(self.whole, dtype=torch.bool)
            shown.as_strided(self.view.shape, self.view.stride(), self.view.storage_offset()).fill_(True)
            stale &= self.owners.take(shown, self.dim)
        return bool(stale.any())


@dataclasses.dataclass(eq=False)
class _Copies:
    """Those of one storage, which all the batches that are slices of one tensor share."""

    common: list[_Copy] = dataclasses.field(default_factory=list)
    """Those that all ranks made together, in order. One is forgotten when no rank has its array."""
    live: list[_Copy] = dataclasses.field(default_factory=list)
    """Those to whose arrays this rank may have written."""
    limit: int = _FEWEST_PRUNED


in_use: "weakref.WeakSet[_Copies]" = weakref.WeakSet()


def memory_for(rows: Any, whole: Tensor) -> Tensor:
    """Return the tensor of a new array: an earlier array's if that shows the same, or else `whole`."""
    with _private.unseen():
        for _, copies in _copies_of([rows]):
            layout = _layout_of(rows)
            for copy in copies.live:
                if copy.view is None and copy.layout == layout:
                    return copy.whole.copy_(whole)
    return whole


def add(rows: Any, whole: Tensor, array: np.ndarray) -> None:
    """Follow an array of a batch. All ranks call this together."""
    copies = _add(rows, copy := _Copy(rows, whole, array))
    copies.common.append(copy)
    if len(copies.common) > copies.limit:
        follow([rows])
        copies.limit = max(2 * len(copies.common), _FEWEST_PRUNED)


def add_view(rows: Any, whole: Tensor, view: Tensor, array: np.ndarray) -> None:
    """Follow an array of a view such as ``x[0]``. One rank may make it alone, so it is not gathered again."""
    _add(rows, _Copy(rows, whole, array, view))


def take_back(batches: Iterable[Any]) -> None:
    """Give batches what the program has written to their arrays."""
    with _private.unseen():
        for rows, copies in _copies_of(batches):
            start, end = _span(rows.part)
            near = [copy for copy in copies.live if copy.start < end and start < copy.end]
            _take_back(rows.part.untyped_storage(), copies, near)


def follow(batches: Iterable[Any]) -> None:
    """Give arrays what may have been written to their batches. All ranks call this together."""
    with _private.unseen():
        for rows, copies in _copies_of(batches):
            memory, (start, end) = rows.part.untyped_storage(), _span(rows.part)
            _take_back(memory, copies, [copy for copy in copies.live if copy.array() is None])
            if copies.common:
                mine = [
                    (
                        copy.array() is not None,
                        copy.start < end and start < copy.end and copy.is_stale(memory),
                    )
                    for copy in copies.common
                ]
                flags = rows.owners.group.reduce(torch.tensor(mine, dtype=torch.int32, device="cpu"), "max")
                pairs = [pair for pair in zip(copies.common, flags.tolist(), strict=True) if pair[1][0]]
                copies.common = [copy for copy, _ in pairs]
                for copy in (copy for copy, (_, is_stale) in pairs if is_stale):
                    copy.whole.copy_(copy.owners.group.gather(copy.part(memory), copy.dim, copy.owners, True))
                    copy.seen = copy.own().clone()
            views = [c for c in copies.live if c.view is not None and c.start < end and start < c.end]
            _refuse_stale(memory, views)


def _take_back(memory: Any, copies: _Copies, chosen: list[_Copy]) -> None:
    dead = {copy for copy in chosen if copy.array() is None}
    written = [copy for copy in chosen if copy.take_back(memory)]
    if dead:
        copies.live = [copy for copy in copies.live if copy not in dead]
    for source in written:
        _refuse_stale(memory, [c for c in copies.live if c.start < source.end and source.start < c.end])


def _refuse_stale(memory: Any, copies: list[_Copy]) -> None:
    if any(copy.array() is not None and copy.is_stale(memory) for copy in copies):
        raise UnsupportedError(
            "A batch has changed, and a NumPy array of it cannot follow as it would on one device: the array "
            "is of a view such as batch[0], or the change came through another array. Take the array after "
            "the change, or copy it with .numpy().copy()."
        )


def _add(rows: Any, copy: _Copy) -> _Copies:
    copies: _Copies = vars(rows.part.untyped_storage()).setdefault("distcore_arrays", _Copies())
    in_use.add(copies)
    copies.live.append(copy)
    return copies


def _copies_of(batches: Iterable[Any]) -> list[tuple[Any, _Copies]]:
    if not in_use or _private.is_in_transform():
        return []
    dense = (rows for rows in batches if type(rows.part) is Tensor and rows.part.layout is torch.strided)
    found = ((rows, getattr(rows.part.untyped_storage(), "distcore_arrays", None)) for rows in dense)
    return [(rows, copies) for rows, copies in found if copies is not None]


def _layout_of(rows: Any) -> tuple[Any, ...]:
    part = rows.part
    return part.storage_offset(), part.shape, part.stride(), part.dtype, rows.row_dim, rows.owners


def _span(part: Tensor) -> tuple[int, int]:
    """Return where a tensor's bytes begin and end in its storage."""
    last = sum((size - 1) * stride for size, stride in zip(part.shape, part.stride(), strict=True))
    return part.storage_offset() * part.itemsize, (part.storage_offset() + last + 1) * part.itemsize


def _differ(first: Tensor, second: Tensor) -> Tensor:
    return (first != second) & ~(first.isnan() & second.isnan())
