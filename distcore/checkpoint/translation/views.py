"""Slices, joins and new shapes of saved tensors. Each reads a box by reading little more of its parts."""

from collections.abc import Sequence

import numpy as np

from distcore.checkpoint.state.sources import Source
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
        self._source.read(wider, block := np.empty(shape_of(wider), DTYPES[self._source.dtype]))
        out[...] = block.view(np.uint8)[..., ::2] | block.view(np.uint8)[..., 1::2] << 4
