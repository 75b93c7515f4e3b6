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
from distcore_torch import _private
from distcore_torch.memory import byte_span

_FEWEST_PRUNED = 64


class _Copy:
    """Gathered rows of a batch, which arrays may show. It keeps neither those nor the batch's memory alive.

    Attributes:
        whole: The gathered rows. A view such as ``x[0]`` has them only while this rank has an array of it.
        seen: This rank's rows of them, when they last equalled the batch's.
        arrays: A weak reference to each array, with the view of `whole` that it shows.
    """

    whole: Any = None
    seen: Any = None
    has_followed = False
    """Whether a change of the batch has been written to `whole`."""

    def __init__(self, rows: Any, whole: Tensor, is_view: bool) -> None:
        self.owners, self.dim, self.is_view = rows.owners, rows.row_dim, is_view
        self.layout, self.span = _layout_of(rows), byte_span(rows.part)
        self.storage = weakref.ref(whole.untyped_storage())
        self.arrays: list[tuple[Any, Tensor]] = []

    def has_array(self) -> bool:
        return any(array() is not None for array, _ in self.arrays)

    def overlaps(self, span: tuple[int, int]) -> bool:
        return self.span[0] < span[1] and span[0] < self.span[1]

    def own(self) -> Tensor:
        return self.owners.take(self.whole, self.dim)

    def part(self, memory: Any) -> Tensor:
        return torch.empty(0, dtype=self.layout[3], device="cpu").set_(memory, *self.layout[:3])

    def take_back(self, memory: Any) -> bool:
        """Give the batch what was written to the arrays, if anything. A rank needs only its own copy."""
        changed = _differ(own := self.own(), self.seen)
        if has_changed := bool(changed.any()):
            part = self.part(memory)
            part.copy_(torch.where(changed, own, part))
            self.seen = own.clone()
        return has_changed

    def gather_again(self, memory: Any) -> None:
        """Give the arrays the batch's values. Ranks without one take part too."""
        values = self.owners.group.gather(self.part(memory), self.dim, self.owners, True)
        if self.whole is not None:
            self.has_followed |= bool(_differ(self.whole, values).any())
            self.whole.data.copy_(values)
            self.seen = self.own().clone()

    def is_stale(self, memory: Any) -> bool:
        """Whether an array differs from this rank's rows of the batch, or may."""
        if self.whole is None:
            return True
        stale = _differ(self.own(), self.part(memory))
        if self.is_view and stale.any():
            shown = torch.zeros_like(self.whole, dtype=torch.bool)
            for _, view in self.arrays:
                shown.as_strided(view.shape, view.stride(), view.storage_offset()).fill_(True)
            stale &= self.owners.take(shown, self.dim)
        return bool(stale.any())


@dataclasses.dataclass(eq=False)
class _Copies:
    """The copies of one storage, which a batch shares with its views."""

    common: list[_Copy] = dataclasses.field(default_factory=list)
    """Those that all ranks made together, in order. One is forgotten when no rank uses it."""
    live: list[_Copy] = dataclasses.field(default_factory=list)
    """Those to whose arrays this rank may have written."""
    limit: int = _FEWEST_PRUNED


in_use: "weakref.WeakSet[_Copies]" = weakref.WeakSet()


def memory_for(rows: Any, whole: Tensor) -> Tensor:
    """Return the tensor of a new array: an earlier array's if that shows the same, or else `whole`."""
    with _private.unseen():
        for _, copies in _copies_of([rows]):
            for copy in copies.live:
                if not copy.is_view and copy.layout == _layout_of(rows):
                    return copy.whole.copy_(whole)
    return whole


def track(rows: Any, whole: Tensor, is_view: bool) -> _Copy:
    """Note gathered rows of which some rank may make an array. All ranks call this together."""
    copies: _Copies = vars(rows.part.untyped_storage()).setdefault("distcore_arrays", _Copies())
    in_use.add(copies)
    if len(copies.common) >= copies.limit:
        follow([rows])
        copies.limit = max(2 * len(copies.common), _FEWEST_PRUNED)
    copies.common.append(copy := _Copy(rows, whole, is_view))
    return copy


def add(rows: Any, copy: _Copy, whole: Tensor, view: Tensor, array: np.ndarray) -> None:
    """Note an array that shows a view of tracked rows. One rank may call this alone."""
    if not copy.arrays:
        copy.whole = whole
        copy.seen = copy.own().clone()
        rows.part.untyped_storage().distcore_arrays.live.append(copy)
    copy.arrays.append((weakref.ref(array), view))


def take_back(batches: Iterable[Any]) -> None:
    """Give batches what the program has written to their arrays."""
    with _private.unseen():
        for rows, copies in _copies_of(batches):
            span = byte_span(rows.part)
            _take_back(rows.part.untyped_storage(), copies, [c for c in copies.live if c.overlaps(span)])


def follow(batches: Iterable[Any], has_changed: bool = True) -> None:
    """Give arrays what may have been written to their batches. All ranks call this together.

    Unless a change is known, views alone are no reason for an exchange.
    """
    with _private.unseen():
        for rows, copies in _copies_of(batches):
            memory, span = rows.part.untyped_storage(), byte_span(rows.part)
            _take_back(memory, copies, [copy for copy in copies.live if not copy.has_array()])
            if any(has_changed or not copy.is_view for copy in copies.common):
                mine = [
                    (
                        c.is_view and c.storage() is not None,
                        c.has_array(),
                        c.overlaps(span) and c.is_stale(memory),
                    )
                    for c in copies.common
                ]
                flags = rows.owners.group.reduce(torch.tensor(mine, dtype=torch.int32, device="cpu"), "max")
                for copy, (has_view, has_array, is_stale) in zip(
                    list(copies.common), flags.tolist(), strict=True
                ):
                    if has_array and is_stale:
                        copy.gather_again(memory)
                    elif not (has_view or has_array):
                        copies.common.remove(copy)
            _refuse_stale(memory, [copy for copy in copies.live if copy.is_view], span)


def _take_back(memory: Any, copies: _Copies, chosen: list[_Copy]) -> None:
    unused = [copy for copy in chosen if not copy.has_array()]
    written = [copy for copy in chosen if copy.take_back(memory)]
    for copy in unused:
        copies.live.remove(copy)
        copy.arrays, copy.whole = [], None if copy.is_view else copy.whole
    for source in written:
        _refuse_stale(memory, copies.live, source.span)


def _refuse_stale(memory: Any, copies: list[_Copy], span: tuple[int, int]) -> None:
    if any(copy.overlaps(span) and copy.has_array() and copy.is_stale(memory) for copy in copies):
        raise UnsupportedError(
            "A batch has changed, and a NumPy array of it cannot follow as it would on one device, as when "
            "the change came through another array. Take the array after the change, or copy it with "
            ".numpy().copy()."
        )


def _copies_of(batches: Iterable[Any]) -> list[tuple[Any, _Copies]]:
    if not in_use or _private.is_in_transform():
        return []
    dense = (rows for rows in batches if type(rows.part) is Tensor and rows.part.layout is torch.strided)
    found = ((rows, getattr(rows.part.untyped_storage(), "distcore_arrays", None)) for rows in dense)
    return [(rows, copies) for rows, copies in found if copies is not None]


def _layout_of(rows: Any) -> tuple[Any, ...]:
    part = rows.part
    return part.storage_offset(), part.shape, part.stride(), part.dtype, rows.row_dim, rows.owners


def _differ(first: Tensor, second: Tensor) -> Tensor:
    return (first != second) & ~(first.isnan() & second.isnan())
