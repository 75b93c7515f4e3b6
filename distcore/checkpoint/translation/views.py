"""Slices, joins and new shapes of saved tensors. Each reads a box by reading little more of its parts."""

from collections.abc import Sequence

import numpy as np

from distcore.checkpoint.state.sources import Rearranged, Source
from distcore.checkpoint.store import DTYPES, Box
from distcore.checkpoint.store.slices import shape_of


def _with(box: Box, dim: int, cut: slice) -> Box:
    return (*box[:dim], cut, *box[dim + 1 :])


class Narrowed:
    """A range of one of a source's dimensions."""

    def __init__(self, source: Source, dim: int, start: int, length: int) -> None:
        self._source, self._dim, self._start = source, dim, start
        self.shape, self.dtype = (*source.shape[:dim], length, *source.shape[dim + 1 :]), source.dtype

    def read(self, box: Box, out: np.ndarray) -> None:
        cut = box[self._dim]
        self._source.read(_with(box, self._dim, slice(cut.start + self._start, cut.stop + self._start)), out)


class Joined:
    """Sources that follow each other along a dimension."""

    def __init__(self, parts: Sequence[Source], dim: int, dtype: str) -> None:
        self._parts, self._dim, self.dtype = parts, dim, dtype
        self.shape = (
            *parts[0].shape[:dim],
            sum(part.shape[dim] for part in parts),
            *parts[0].shape[dim + 1 :],
        )

    def read(self, box: Box, out: np.ndarray) -> None:
        dim, wanted, offset = self._dim, box[self._dim], 0
        for part in self._parts:
            start, stop = max(wanted.start, offset), min(wanted.stop, offset + part.shape[dim])
            if start < stop:
                target = out[(*[slice(None)] * dim, slice(start - wanted.start, stop - wanted.start))]
                part.read(_with(box, dim, slice(start - offset, stop - offset)), target)
            offset += part.shape[dim]


class _Squeezed:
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
        self._source.read(wider, block := np.empty(shape_of(wider), DTYPES[self._source.dtype]))
        out[...] = block.view(np.uint8)[..., ::2] | block.view(np.uint8)[..., 1::2] << 4


def permuted(source: Source, order: Sequence[int]) -> Source:
    """Return a source with its dimensions in another order."""
    labels = tuple(map(str, range(len(order))))
    return Rearranged(source, labels, tuple(source.shape[d] for d in order), tuple(labels[d] for d in order))


def reshaped(source: Source, shape: Sequence[int]) -> Source:
    """Return a source with the same elements, in row-major order, in another shape."""
    old, new = (tuple(size for size in each if size != 1) for each in (source.shape, shape))
    if old != new and 0 not in new:
        # Dimensions are merged, then split, in the smallest groups that hold the same elements on both sides.
        ends = sorted(set(np.cumprod(old).tolist()) & set(np.cumprod(new).tolist()))
        merged = tuple(end // start for start, end in zip([1, *ends], ends, strict=False))
        before, between, after = (
            tuple(map(str, np.searchsorted(ends, np.cumprod(sizes)))) for sizes in (old, merged, new)
        )
        source = Rearranged(Rearranged(_Squeezed(source, old), before, merged, between), between, new, after)
    return _Squeezed(source, tuple(shape))
