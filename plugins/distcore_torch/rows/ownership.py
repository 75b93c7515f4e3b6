"""Which rank holds each position along the dimension in which a tensor's rows lie."""

import functools
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

RowGroup = Any
"""A `group.RowGroup`, which builds on this module. Only its `size` and `index` are used here."""

_KEPT = 1024
_known: "weakref.WeakValueDictionary[Any, Ownership]" = weakref.WeakValueDictionary()


class Ownership:
    """Runs of positions, each held by one rank. A rank keeps its positions in ascending order.

    A new batch has one run for each rank. Merging it with the time steps before it, concatenating batches or
    picking rows gives more. Equal ownerships are the same object.

    Attributes:
        codes: For each run, twice its rank's index in the group, plus one if it is padding.
        counts: How many positions each rank holds.
        count: How many this rank holds.
    """

    def __init__(self, group: RowGroup, codes: np.ndarray, lengths: np.ndarray) -> None:
        self.group, self.codes, self.lengths = group, codes, lengths
        self.size = int(lengths.sum())
        self.counts = tuple(np.bincount(codes >> 1, lengths, group.size).astype(np.int64).tolist())
        self.count = self.counts[group.index]
        self.has_padding = bool((codes & 1).any())

    @classmethod
    def of(cls, group: RowGroup, codes: Any, lengths: Any = None) -> "Ownership":
        """Return the ownership with these runs or, without lengths, with one code for each position."""
        codes = np.asarray(codes, np.int64)
        lengths = np.ones_like(codes) if lengths is None else np.asarray(lengths, np.int64)
        codes, lengths = codes[lengths > 0], lengths[lengths > 0]
        starts = np.flatnonzero(np.diff(codes, prepend=-1))
        codes, lengths = codes[starts], np.add.reduceat(lengths, starts)
        key = group, codes.tobytes(), lengths.tobytes()
        return _known.get(key) or _known.setdefault(key, cls(group, codes, lengths))

    @staticmethod
    @functools.lru_cache(_KEPT)
    def even(group: RowGroup, size: int) -> "Ownership":
        """Return consecutive shares that are as equal as they can be."""
        ranks = np.arange(group.size)
        return Ownership.of(group, 2 * ranks, size // group.size + (ranks < size % group.size))

    @staticmethod
    def joined(parts: Sequence["Ownership"]) -> "Ownership":
        """Return that of a concatenation."""
        codes, lengths = zip(*((part.codes, part.lengths) for part in parts), strict=True)
        return Ownership.of(parts[0].group, np.concatenate(codes), np.concatenate(lengths))

    @functools.cached_property
    def unpadded(self) -> "Ownership":
        """The same ranks, with padding taken for real rows."""
        return Ownership.of(self.group, self.codes & ~1, self.lengths)

    def matches(self, other: "Ownership") -> bool:
        """Whether the same ranks hold the same positions."""
        return self is other or ((self.has_padding or other.has_padding) and self.unpadded is other.unpadded)

    def by_position(self) -> np.ndarray:
        """Return each position's code."""
        return np.repeat(self.codes, self.lengths)

    def positions(self) -> np.ndarray:
        """Return this rank's positions."""
        mine = self.codes >> 1 == self.group.index
        lengths = self.lengths[mine]
        return np.arange(self.count) + np.repeat(np.cumsum(self.lengths)[mine] - np.cumsum(lengths), lengths)

    def real(self) -> np.ndarray:
        """Return whether each of this rank's positions is a real row, and not padding."""
        mine = self.codes >> 1 == self.group.index
        return np.repeat(self.codes[mine] & 1 == 0, self.lengths[mine])

    def padded(self, real: np.ndarray) -> "Ownership":
        """Return the same ranks, with padding wherever a position is not real."""
        return Ownership.of(self.group, self.by_position() | ~real)

    def pick(self, positions: np.ndarray) -> tuple["Ownership", np.ndarray]:
        """Return the ownership of some positions in a row, and where this rank keeps those that it has."""
        ends = np.cumsum(self.lengths)
        runs = np.searchsorted(ends, positions, side="right")
        is_mine = self.codes >> 1 == self.group.index
        shifts = np.cumsum(self.lengths * is_mine) - ends
        return Ownership.of(self.group, self.codes[runs]), (positions + shifts[runs])[is_mine[runs]]

    def take(self, whole: torch.Tensor, dim: int) -> torch.Tensor:
        """Return this rank's part of a whole tensor."""
        if self._start is not None:
            return whole.narrow(dim, self._start, self.count)
        return whole.index_select(dim, torch.from_numpy(self.positions()).to(whole.device))

    @functools.cached_property
    def _start(self) -> int | None:
        positions = self.positions()
        start = int(positions[0]) if self.count else 0
        return start if not self.count or positions[-1] - start + 1 == self.count else None

    def order(self) -> np.ndarray | None:
        """Return the positions of rank 0, then those of rank 1 and so on. None stands for ascending."""
        if (np.diff(self.codes >> 1) >= 0).all():
            return None
        return np.argsort(self.by_position() >> 1, kind="stable")


@functools.lru_cache(_KEPT)
def merged(owners: Ownership, outer: int, inner: int) -> Ownership:
    """Return the ownership after so many elements before and after the dimension have been merged with it."""
    if outer == inner == 1:
        return owners
    return Ownership.of(owners.group, np.tile(owners.codes, outer), np.tile(owners.lengths * inner, outer))


@functools.lru_cache(_KEPT)
def unmerged(owners: Ownership, outer: int, inner: int) -> Ownership | None:
    """Undo `merged`, if the ranks hold whole slices of the dimension that results."""
    if outer == inner == 1:
        return owners
    if not outer * inner or owners.size % (outer * inner):
        return None
    lengths = np.diff(np.minimum(np.cumsum(owners.lengths), owners.size // outer), prepend=0)
    first = Ownership.of(owners.group, owners.codes, lengths // inner)
    if merged(first, outer, inner) is owners:
        return first
    return unmerged(owners.unpadded, outer, inner) if owners.has_padding else None
