"""Floats of 4 and 6 bits, which a safetensors file packs without gaps, the lowest bits first."""

import math
from collections.abc import Iterable, Iterator

import numpy as np

from distcore.checkpoint.store.datafile import DataFile
from distcore.checkpoint.store.header import DTYPES, PACKED_BITS, HeaderEntry
from distcore.checkpoint.store.slices import Box, chunk_indices, view

_ELEMENTS_AT_ONCE = 1 << 19
_GROUP = 4
"""So many elements fill whole bytes, whatever their width."""


def read(file: DataFile, entry: HeaderEntry, box: Box, out: np.ndarray) -> None:
    """Copy a box of a packed array, which is not empty, to `out`."""
    bits = PACKED_BITS[entry.dtype]
    strides = [math.prod(entry.shape[dim + 1 :]) for dim in range(len(box))]
    # The range that is read has whole rows, so the limit is counted in those.
    for index in chunk_indices((len(out), *entry.shape[1:]), _ELEMENTS_AT_ONCE):
        rows = index[0] if index else slice(0, len(out))
        part = [slice(box[0].start + rows.start, box[0].start + rows.stop), *box[1:]]
        inside = [rows]
        for dim, cut in enumerate(index[1:], 1):
            part[dim] = slice(max(cut.start, box[dim].start), min(cut.stop, box[dim].stop))
            inside.append(slice(part[dim].start - box[dim].start, part[dim].stop - box[dim].start))
        if any(cut.start >= cut.stop for cut in part):
            continue
        first = sum(cut.start * stride for cut, stride in zip(part, strides, strict=True))
        last = sum((cut.stop - 1) * stride for cut, stride in zip(part, strides, strict=True))
        start, stop = (first - first % _GROUP) * bits // 8, -(-(last + 1) * bits // 8)
        data = file.take(entry.offset + start, entry.offset + stop)
        stream = np.unpackbits(np.frombuffer(data, np.uint8), bitorder="little")
        codes = np.packbits(stream[: len(stream) // bits * bits].reshape(-1, bits), 1, bitorder="little")
        target = view(out, inside)
        target[...] = np.ndarray(target.shape, DTYPES[entry.dtype], codes.data, first % _GROUP, strides)


def packed(chunks: Iterable[memoryview], dtype: str) -> Iterator[memoryview]:
    """Pack a stream of elements that take a byte each."""
    rest = np.empty(0, np.uint8)
    for chunk in chunks:
        for start in range(0, len(chunk), _ELEMENTS_AT_ONCE):
            codes = np.frombuffer(chunk[start : start + _ELEMENTS_AT_ONCE], np.uint8)
            bits = np.unpackbits(codes[:, None], 1, count=PACKED_BITS[dtype], bitorder="little")
            stream = np.concatenate([rest, bits.reshape(-1)])
            whole, rest = np.split(stream, [len(stream) // 8 * 8])
            yield np.packbits(whole, bitorder="little").data
