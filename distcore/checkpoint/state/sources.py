"""Saved tensors as a target wants them. Each kind of source reads a box by reading little more of another."""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any, Protocol, TypeVar

import numpy as np

from distcore.backend.checkpoints import Dims
from distcore.checkpoint.store import DTYPES, Box, Reader
from distcore.checkpoint.store.slices import chunk_indices, full_box, shape_of, view

T = TypeVar("T")

_BUFFER_ELEMENTS = 1 << 21
"""The most that is held at once where values cannot go straight to their place."""


class Source(Protocol):
    """A tensor that can be read in parts."""

    shape: tuple[int, ...]
    dtype: str

    def read(self, box: Box, out: np.ndarray) -> None:
        """Copy a box, which is not empty, into an array of any strides, casting to its dtype."""


def whole(source: Source) -> np.ndarray:
    """Return all of a source."""
    out = np.empty(source.shape, DTYPES[source.dtype])
    if out.size:
        source.read(full_box(source.shape), out)
    return out


class Probe(np.ndarray):
    """An array without memory. Reading into it, or a view of it, only notes what would be read."""

    wanted: dict[Reader, list[tuple[str, Box]]]

    def __array_finalize__(self, parent: Any) -> None:
        self.wanted = getattr(parent, "wanted", {})

    def __setitem__(self, index: Any, value: Any) -> None:
        pass

    def resized(self, shape: tuple[int, ...]) -> "Probe":
        """Return one of another shape, which notes in the same place."""
        probe = Probe(shape, np.uint8, bytearray(1), strides=(0,) * len(shape))
        probe.wanted = self.wanted
        return probe


def check(parts: Iterable[tuple[Source, Box]]) -> None:
    """Raise what reading these boxes would, without keeping any of them in memory."""
    probe = Probe((), np.uint8)
    for source, box in parts:
        if math.prod(shape_of(box)):
            source.read(box, probe.resized(shape_of(box)))
    for reader, wanted in probe.wanted.items():
        reader.check(wanted)


def are_equal(first: Source, second: Source, box: Box) -> bool:
    """Whether two sources of one shape agree within a box."""
    for index in chunk_indices(shape_of(box), _BUFFER_ELEMENTS) if math.prod(shape_of(box)) else ():
        cuts = itertools.zip_longest(box, index, fillvalue=slice(None))
        part = tuple(slice((r := range(whole.start, whole.stop)[cut]).start, r.stop) for whole, cut in cuts)
        arrays = np.empty((2, *shape_of(part)), DTYPES[first.dtype])
        first.read(part, arrays[0, ...])
        second.read(part, arrays[1, ...])
        if arrays[0].tobytes() != arrays[1].tobytes():
            return False
    return True


class Stored:
    """A tensor of a checkpoint."""

    def __init__(self, reader: Reader, key: str) -> None:
        self._reader, self._key = reader, key
        self.shape, self.dtype = reader.tensors[key].shape, reader.tensors[key].dtype

    def read(self, box: Box, out: np.ndarray) -> None:
        if isinstance(out, Probe):
            out.wanted.setdefault(self._reader, []).append((self._key, box))
        else:
            self._reader.read(self._key, box, out=out)


class InMemory:
    """An array or, if `boxes` are given, copies of only those parts of it."""

    def __init__(self, array: np.ndarray, boxes: Sequence[Box] | None = None) -> None:
        self.shape, self.dtype = array.shape, array.dtype.name
        self._array = array if boxes is None else None
        self._parts = {repr(box): view(array, box).copy() for box in boxes or ()}

    def read(self, box: Box, out: np.ndarray) -> None:
        out[...] = self._parts[repr(box)] if self._array is None else view(self._array, box)


class Scaled:
    """A source times a number."""

    def __init__(self, source: Source, factor: float) -> None:
        self._source, self._factor = source, factor
        self.shape, self.dtype = source.shape, source.dtype

    def read(self, box: Box, out: np.ndarray) -> None:
        self._source.read(box, out)
        if not isinstance(out, Probe):
            np.multiply(out, self._factor, out=out, dtype=np.float64, casting="unsafe")


class Flipped:
    """A source with some dimensions back to front."""

    def __init__(self, source: Source, dims: Sequence[int]) -> None:
        self._source, self._dims = source, tuple(dims)
        self.shape, self.dtype = source.shape, source.dtype

    def read(self, box: Box, out: np.ndarray) -> None:
        mirrored = [
            slice(size - cut.stop, size - cut.start) if dim in self._dims else cut
            for dim, (cut, size) in enumerate(zip(box, self.shape, strict=True))
        ]
        self._source.read(tuple(mirrored), np.flip(out, self._dims))


class Interleaved:
    """A source with one dimension read as a matrix of so many rows, and then taken column by column."""

    def __init__(self, source: Source, dim: int, rows: int) -> None:
        self._source, self._dim = source, dim
        self.shape, self.dtype = source.shape, source.dtype
        self._order = np.arange(self.shape[dim]).reshape(rows, -1).T.ravel()

    def read(self, box: Box, out: np.ndarray) -> None:
        dim, size = self._dim, self.shape[self._dim]
        other = next((d for d in range(len(box)) if d != dim), dim)
        step = len(self._order) if other == dim else max(_BUFFER_ELEMENTS // size, 1)
        for start in range(0, out.shape[other], step):
            part = view(out, (*[slice(None)] * other, slice(start, start + step)))
            covering = list(box)
            covering[other] = slice(box[other].start + start, box[other].start + start + part.shape[other])
            covering[dim] = slice(0, size)
            if (block := _block(self._source, tuple(covering), out)) is not None:
                part[...] = block.take(self._order[box[dim]], dim)


def _block(source: Source, box: Box, out: np.ndarray) -> np.ndarray | None:
    """Return a box that is needed to fill an array, unless that is a probe."""
    if isinstance(out, Probe):
        source.read(box, out.resized(shape_of(box)))
        return None
    source.read(box, block := np.empty(shape_of(box), DTYPES[source.dtype]))
    return block


class Rearranged:
    """A source with its dimensions in another order, and perhaps merged or split. See `Dims`."""

    def __init__(self, source: Source, have: Dims, shape: tuple[int, ...], want: Dims) -> None:
        self._source = source
        self.shape, self.dtype = shape, source.dtype
        self._groups = [
            ([d for d, x in enumerate(have) if x == label], [d for d, x in enumerate(want) if x == label])
            for label in dict.fromkeys((*want, *have))
        ]
        """For each label, its dimensions in the source and in the result."""

    @property
    def fits(self) -> bool:
        """Whether the sizes agree. Heads must match where both sides have them."""
        for theirs, ours in self._groups:
            there, here = [self._source.shape[d] for d in theirs], [self.shape[d] for d in ours]
            if math.prod(there) != math.prod(here) or (len(there) > 1 and len(here) > 1 and there != here):
                return False
        return True

    def read(self, box: Box, out: np.ndarray) -> None:
        if all(len(theirs) == len(ours) for theirs, ours in self._groups):
            pairs = sorted(pair for group in self._groups for pair in zip(*group, strict=True))
            order = [ours for _, ours in pairs]
            return self._source.read(tuple(box[dim] for dim in order), out.transpose(order))
        rows = max(_BUFFER_ELEMENTS // math.prod(self.shape[1:]), 1)
        for start in range(0, len(out), rows):
            part = out[start : start + rows]
            first = box[0].start + start
            self._regroup((slice(first, first + len(part)), *box[1:]), part)

    def _regroup(self, box: Box, out: np.ndarray) -> None:
        """Of each group of dimensions, read a range of the first and all of the others."""
        have = self._source.shape
        covering = [slice(0, size) for size in have]
        merged, inside, sizes, wanted = [], [], list(self.shape), list(box)
        for theirs, ours in self._groups:
            step = math.prod(self.shape[d] for d in ours[1:])
            their_step = math.prod(have[d] for d in theirs[1:])
            start, stop = (box[ours[0]].start * step, box[ours[0]].stop * step) if ours else (0, 1)
            low, high = start // their_step, -(-stop // their_step)
            if theirs:
                covering[theirs[0]] = slice(low, high)
            if ours:
                sizes[ours[0]], wanted[ours[0]] = (stop - start) // step, slice(None)
            merged.append((high - low) * their_step)
            inside.append(slice(start - low * their_step, stop - low * their_step))
        if (block := _block(self._source, tuple(covering), out)) is not None:
            block = block.transpose([dim for theirs, _ in self._groups for dim in theirs]).reshape(merged)
            out[...] = block[tuple(inside)].reshape(sizes)[tuple(wanted)]


def _with(entries: tuple[T, ...], dim: int, entry: T) -> tuple[T, ...]:
    """Return a shape or a box with one dimension replaced."""
    return (*entries[:dim], entry, *entries[dim + 1 :])


class Narrowed:
    """A range of one of a source's dimensions."""

    def __init__(self, source: Source, dim: int, start: int, length: int) -> None:
        self._source, self._dim, self._start = source, dim, start
        self.shape, self.dtype = _with(source.shape, dim, length), source.dtype

    def read(self, box: Box, out: np.ndarray) -> None:
        cut = box[self._dim]
        self._source.read(_with(box, self._dim, slice(cut.start + self._start, cut.stop + self._start)), out)


class Joined:
    """Sources that follow each other along a dimension."""

    def __init__(self, parts: Sequence[Source], dim: int, dtype: str) -> None:
        self._parts, self._dim, self.dtype = parts, dim, dtype
        self.shape = _with(parts[0].shape, dim, sum(part.shape[dim] for part in parts))

    def read(self, box: Box, out: np.ndarray) -> None:
        dim, wanted, offset = self._dim, box[self._dim], 0
        for part in self._parts:
            start, stop = max(wanted.start, offset), min(wanted.stop, offset + part.shape[dim])
            if start < stop:
                target = out[(*[slice(None)] * dim, slice(start - wanted.start, stop - wanted.start))]
                part.read(_with(box, dim, slice(start - offset, stop - offset)), target)
            offset += part.shape[dim]


class Squeezed:
    """A source with dimensions of size 1 added or removed."""

    def __init__(self, source: Source, shape: tuple[int, ...]) -> None:
        self._source, self.shape, self.dtype = source, shape, source.dtype

    def read(self, box: Box, out: np.ndarray) -> None:
        cuts = (cut for cut, size in zip(box, self.shape, strict=True) if size != 1)
        theirs = tuple(slice(0, 1) if size == 1 else next(cuts) for size in self._source.shape)
        self._source.read(theirs, out.reshape(shape_of(theirs)))  # Such a reshape never copies.


class Paired:
    """Floats of 4 bits as bytes, in pairs along the last dimension, the first in the low half."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self.shape, self.dtype = (*source.shape[:-1], source.shape[-1] // 2), "uint8"

    def read(self, box: Box, out: np.ndarray) -> None:
        wider = (*box[:-1], slice(2 * box[-1].start, 2 * box[-1].stop))
        if (block := _block(self._source, wider, out)) is not None:
            out[...] = block.view(np.uint8)[..., ::2] | block.view(np.uint8)[..., 1::2] << 4
