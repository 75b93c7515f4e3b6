"""Reading ranges of one file, and parts of the arrays in it.

A checkpoint's file ends with a table that holds a checksum for each block of the bytes before it, so a range
is verified by reading little more than itself.
An object store gets few and large requests, several at a time.
"""

import bisect
import collections
import contextlib
import itertools
import math
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import xxhash

from distcore.checkpoint.store import header
from distcore.checkpoint.store.folder import PART_BYTES, TRANSFERS, Folder, in_parallel
from distcore.checkpoint.store.header import DTYPES, HeaderEntry
from distcore.checkpoint.store.manifest import StoredFile
from distcore.checkpoint.store.problems import DamagedError, Invalid, brief, error_context
from distcore.checkpoint.store.slices import Box, full_box, view
from distcore.tensors.buffers import aligned_empty

BLOCK_BYTES = 1 << 16
CHUNK_BYTES = 1 << 21
"""How much is read at a time: little enough to stay in the processor's cache from one step to the next."""
TABLE = "__checksums__"
DIGEST_BYTES = 8
PAGE_BYTES = 1 << 14
"""How far to read ahead in headers and indexes."""

Range = tuple[int, int]
Move = tuple[int, int, np.dtype[Any], Sequence[int], np.ndarray]
"""A range of a file, the dtype and strides of the values in it, and the array that they go to."""

_GAP_BYTES = 128 << 10
"""Downloading a gap of this size costs less than another request."""
_READ_AHEAD_BYTES = 1 << 20

_scratch = threading.local()


def block_digests(data: memoryview) -> bytes:
    """Return the checksums of consecutive blocks."""
    digest = xxhash.xxh3_64_digest
    return b"".join([digest(data[start : start + BLOCK_BYTES]) for start in range(0, len(data), BLOCK_BYTES)])


class DataFile:
    """An open safetensors file. With its record in a manifest, every byte that is read is verified."""

    def __init__(
        self, folder: Folder, name: str, record: StoredFile | None = None, *, has_header: bool = True
    ) -> None:
        """Without a header it is a file of another format, whose reader says where the arrays are."""
        self._folder, self._name = folder, name
        self.path = folder.locate(name)
        self._table: bytes | None = None
        self._last_block = (-1, b"")
        """Neighbouring ranges and small arrays share blocks, which are read only once."""
        self.entries: dict[str, HeaderEntry] = {}
        self.size = self._end = checked_size(folder, name, record)
        if has_header:
            self._read_header(record)

    def damaged(self, problem: str) -> DamagedError:
        """Return an error that names this file."""
        return DamagedError(f"{self.path} is damaged: {problem}.")

    def read(self, entry: HeaderEntry, out: np.ndarray) -> None:
        """Copy all of an array, which is not empty."""
        read_all([(self, list(self.plan(entry, full_box(out.shape), out)))])

    def plan(self, entry: HeaderEntry, box: Box, out: np.ndarray) -> Iterator[Move]:
        """Yield the moves that copy a box of an array, which is not empty, to `out`."""
        dtype = DTYPES[entry.dtype]
        steps = entry.strides or [math.prod(entry.shape[dim + 1 :]) for dim in range(len(box))]
        strides = [dtype.itemsize * step for step in steps]
        origin = entry.offset + sum([e.start * stride for e, stride in zip(box, strides, strict=True)])
        if entry.strides:  # Go through the file from front to back.
            order = sorted(range(len(box)), key=lambda dim: -strides[dim])
            out, strides = out.transpose(order), [strides[dim] for dim in order]
        # spans[dim] is the distance from the first to the last byte wanted of dimensions dim and up.
        spans = [dtype.itemsize]
        for size, stride in zip(reversed(out.shape), reversed(strides), strict=True):
            spans.insert(0, spans[0] + (size - 1) * stride)
        if spans[0] <= 2 * BLOCK_BYTES:
            yield origin, origin + spans[0], dtype, strides, out
            return
        # Step along one dimension: the first whose rows fit in a chunk, with no gaps worth skipping in it.
        gaps = [d for d, n in enumerate(out.shape) if n > 1 and strides[d] - spans[d + 1] >= BLOCK_BYTES]
        dim = next(d for d in range(max(gaps, default=0), len(box)) if spans[d + 1] <= CHUNK_BYTES)
        rows = 1 if dim in gaps else (CHUNK_BYTES - spans[dim + 1]) // max(strides[dim], 1) + 1
        for index in itertools.product(*map(range, out.shape[:dim])):
            base = origin + sum(i * stride for i, stride in zip(index, strides, strict=False))
            for row in range(0, out.shape[dim], rows):
                target = view(out, (*index, slice(row, row + rows)))
                start = base + row * strides[dim]
                stop = start + (len(target) - 1) * strides[dim] + spans[dim + 1]
                yield start, stop, dtype, strides[dim:], target

    def chunks(self, start: int, stop: int, ahead: int = _READ_AHEAD_BYTES) -> Iterator[memoryview]:
        """Yield a range of the file in pieces, each valid until the next read on this thread.

        From an object store, a short range brings its neighbours into the cache, up to `ahead` bytes.
        """
        starts = range(start, stop, CHUNK_BYTES)
        if len(starts) <= 1 or self._is_at_hand(start, stop):
            yield from (self._range(low, min(low + CHUNK_BYTES, stop), ahead) for low in starts)
            return
        step = PART_BYTES // 2
        for first in range(start, stop, step * TRANSFERS):
            starts = range(first, min(first + step * TRANSFERS, stop), step)
            yield from in_parallel(lambda low: self._download(low, min(low + step, stop)), starts, TRANSFERS)

    def take(self, start: int, stop: int, ahead: int = _READ_AHEAD_BYTES) -> bytes:
        """Return a range of the file."""
        return b"".join(map(bytes, self.chunks(start, stop, ahead)))

    def ranges(self) -> list[Range]:
        """Cut all of the file that `check` verifies into chunks."""
        return [(start, min(start + CHUNK_BYTES, self._end)) for start in range(0, self._end, CHUNK_BYTES)]

    def check(self, start: int, stop: int) -> None:
        """Verify a range of the file, which may run past its end."""
        collections.deque(self.chunks(start, min(stop, self._end)), maxlen=0)

    def _bytes(self, start: int, stop: int) -> bytes:
        if stop > self._end:
            raise Invalid("its header runs into its checksums")
        return self.take(start, stop, PAGE_BYTES)

    def _read_header(self, record: StoredFile | None) -> None:
        with error_context(self.path):
            if record is not None:
                self._read_table(record)
            self.entries, self.metadata = header.decode(self._bytes, self.size)
            if record is not None:
                table = self.entries.pop(TABLE, None)
                if table is None or (table.offset, table.nbytes) != (self._end, self.size - self._end):
                    raise Invalid("it does not end with its checksums")

    def _read_table(self, record: StoredFile) -> None:
        length = -(-self.size // (BLOCK_BYTES + DIGEST_BYTES)) * DIGEST_BYTES
        self._end = self.size - length
        table = self._folder.read_range(self._name, self._end, length)
        if xxhash.xxh3_64_hexdigest(table) != record.checksum:
            raise Invalid("its table of checksums is not the one that the manifest records")
        self._table = bytes(table)

    def _range(self, start: int, stop: int, ahead: int = _READ_AHEAD_BYTES) -> memoryview:
        """Return up to a chunk of the file, valid until the next read on this thread."""
        if not hasattr(_scratch, "buffer"):
            _scratch.buffer = aligned_empty([CHUNK_BYTES + 2 * BLOCK_BYTES], DTYPES["uint8"]).data
        buffer: memoryview = _scratch.buffer
        if self._folder.remote:
            return self._remote_range(start, buffer[: stop - start], ahead)
        if self._table is None:
            self._folder.read_into(self._name, start, buffer[: stop - start])
            return buffer[: stop - start]
        low, high = start - start % BLOCK_BYTES, min(stop + -stop % BLOCK_BYTES, self._end)
        position, block = self._last_block
        known = len(block) if position == low else 0
        if low + known == high:
            return memoryview(block)[start - low : stop - low]
        buffer[:known] = block[:known]
        fresh = buffer[known : high - low]
        self._folder.read_into(self._name, low + known, fresh)
        self._verify(low + known, fresh)
        if stop < high:
            last = stop - stop % BLOCK_BYTES
            self._last_block = (last, bytes(buffer[last - low : high - low]))
        return buffer[start - low : stop - low]

    def _remote_range(self, start: int, buffer: memoryview, ahead: int) -> memoryview:
        """Return as many bytes as a buffer holds, which is filled only if they come from the cache."""
        cache, stop = self._folder.cache, start + len(buffer)
        if cache.read_into(self.path, start, buffer):
            return buffer
        if len(buffer) <= min(ahead, _GAP_BYTES) and not cache.is_full:
            with contextlib.suppress(DamagedError):  # The damage may be in a neighbour.
                return self._download(start, stop, ahead, keep=True)
        return self._download(start, stop)

    def _download(self, start: int, stop: int, unit: int = 1, *, keep: bool = False) -> memoryview:
        """Request a range, widened to multiples of a unit, and verify it."""
        unit = unit if self._table is None else max(unit, BLOCK_BYTES)
        low, high = start - start % unit, min(stop + -stop % unit, self._end)
        data = self._folder.read_range(self._name, low, high - low)
        self._verify(low, data)
        if keep or self._folder.cache.is_required:
            self._folder.cache.write(self.path, low, data)
        return data[start - low : stop - low]

    def _is_at_hand(self, start: int, stop: int) -> bool:
        return not self._folder.remote or self._folder.cache.has(self.path, start, stop)

    def _verify(self, start: int, data: memoryview) -> None:
        if (table := self._table) is None:
            return
        found, first = block_digests(data), start // BLOCK_BYTES * DIGEST_BYTES
        if table.startswith(found, first):
            return
        wrong = next(n for n, byte in enumerate(found) if byte != table[first + n])
        low = start + wrong // DIGEST_BYTES * BLOCK_BYTES
        high = min(low + BLOCK_BYTES, self._end)
        inside = [e.name for e in self.entries.values() if e.offset < high and e.offset + e.nbytes > low]
        raise self.damaged(
            f"bytes {low} to {high} do not match their checksum"
            + (f" (in {brief(inside)})" if inside else "")
        )


def read_all(plans: Sequence[tuple[DataFile, Sequence[Move]]]) -> None:
    """Carry out the moves that `plan` gave for some files. Those of remote files share requests."""
    remote = []
    for file, moves in plans:
        if file._folder.remote and not all(file._is_at_hand(*move[:2]) for move in moves):
            remote.append((file, moves))
        else:
            _move_in_turn(file, moves)
    total = sum(stop - start for _, moves in remote for start, stop, *_ in moves)
    limit = min(max(total // TRANSFERS, CHUNK_BYTES), PART_BYTES)
    requests: list[tuple[DataFile, Range, list[Move]]] = []
    for file, moves in remote:
        ranges, first = _merged([move[:2] for move in moves], limit), len(requests)
        requests.extend((file, each, []) for each in ranges)
        for move in moves:
            position = bisect.bisect_right(ranges, move[0], key=lambda each: each[0]) - 1
            requests[first + position][-1].append(move)
    in_parallel(lambda request: _move_together(*request), requests, TRANSFERS)


def check_all(ranges: Mapping[DataFile, Iterable[Range]]) -> None:
    """Verify ranges of some files. Those of remote files are cached, so reading them makes no request."""
    requests = []
    for file, wanted in ranges.items():
        if file._folder.remote:
            requests += [(file, *each) for each in _merged(wanted) if not file._is_at_hand(*each)]
        elif file._table is not None:  # Without checksums, reading would show no more than the size did.
            for start, stop in _merged(wanted, CHUNK_BYTES, gap=0):
                file.check(start, stop)

    def fetch(request: tuple[DataFile, int, int]) -> None:
        request[0]._download(*request[1:], keep=True)

    in_parallel(fetch, requests, TRANSFERS)


def _merged(ranges: Iterable[Range], limit: int = PART_BYTES, gap: int = _GAP_BYTES) -> list[Range]:
    """Join ranges that overlap or nearly touch, up to a length.

    Each of them lies whole in the last result that starts no later than it does.
    """
    found: list[Range] = []
    for start, stop in sorted(ranges):
        if found and start - found[-1][1] <= gap and stop - found[-1][0] <= limit:
            found[-1] = (found[-1][0], max(found[-1][1], stop))
        else:
            found.append((start, stop))
    return found


def _move_in_turn(file: DataFile, moves: Iterable[Move]) -> None:
    for start, stop, dtype, strides, target in moves:
        target[...] = np.ndarray(target.shape, dtype, file._range(start, stop), 0, strides)


def _move_together(file: DataFile, whole: Range, moves: Sequence[Move]) -> None:
    if len(moves) == 1:
        return _move_in_turn(file, moves)
    data = file._download(*whole)
    for start, _, dtype, strides, target in moves:
        target[...] = np.ndarray(target.shape, dtype, data, start - whole[0], strides)


def checked_size(folder: Folder, name: str, record: StoredFile | None) -> int:
    """Return the size of a file, which must exist and agree with its record."""
    size = folder.size(name)
    if size is None:
        raise DamagedError(f"{folder.locate(name)} is missing.")
    if record is not None and size != record.size:
        state = "truncated" if size < record.size else "too long"
        raise DamagedError(f"{folder.locate(name)} is {state}: it has {size} bytes, not {record.size}.")
    return size
