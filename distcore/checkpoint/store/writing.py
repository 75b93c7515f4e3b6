"""Writing one rank's safetensors files."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import xxhash

from distcore.checkpoint.store import header, names
from distcore.checkpoint.store.datafile import BLOCK_BYTES, DIGEST_BYTES, TABLE, block_digests
from distcore.checkpoint.store.folder import Bytes, Folder
from distcore.checkpoint.store.group import CheckpointGroup
from distcore.checkpoint.store.header import DTYPES, HeaderEntry, name_of
from distcore.checkpoint.store.manifest import StoredFile
from distcore.checkpoint.store.outline import Outline, OwnPart
from distcore.checkpoint.store.problems import Invalid
from distcore.checkpoint.store.slices import chunk_indices, view
from distcore.errors import CheckpointError
from distcore.tensors.buffers import ALIGNMENT, aligned_empty

MAX_FILE_BYTES = 4 << 30
MAX_FILE_ENTRIES = 50_000
"""Past either limit, the next tensor starts a new file."""

_CHUNK_BYTES = 1 << 19
_PADDED_FROM_BYTES = 128 * BLOCK_BYTES
"""From this size, a file's arrays start on a block, so that reading one involves none of its neighbours."""
_HALF_INFINITY = {"float16": 0x7C00, "bfloat16": 0x7F80}
"""`np.isfinite` takes these one at a time, and comparing their bits is many times faster."""


def write_files(folder: Folder, group: CheckpointGroup, save_id: str, outline: Outline) -> dict[str, Any]:
    """Write this rank's share durably, and return its result: what the manifest needs to know of it."""
    files: list[dict[str, Any]] = []
    sums = [0] * (len(outline.tensors) + 1)  # The last is that of the per-rank state, which is not kept.
    nonfinite: set[str] = set()
    for parts in _share_out(outline.parts) or ([[]] if outline.metadata else []):
        name = names.data_name(save_id, group.rank, group.world_size, len(files))
        try:
            stream = _Stream(parts, {} if files else outline.metadata, sums)
        except Invalid as problem:
            raise CheckpointError(f"Could not write {folder.locate(name)}: {problem}.") from None
        folder.put(name, stream, size=stream.size)
        nonfinite |= stream.nonfinite
        first = parts[0].tensor if files else 0
        record = StoredFile(name, group.rank, first, stream.size, xxhash.xxh3_64_hexdigest(stream.table))
        files.append(record._asdict())
    return {"files": files, "nonfinite": list(nonfinite), "checksums": np.array(sums[:-1], "<u8").tobytes()}


def merge_results(results: Iterable[dict[str, Any]]) -> tuple[list[dict[str, Any]], list[int], list[str]]:
    """Return the files of all ranks, the checksum of each tensor, and the keys that are not finite."""
    files, nonfinite = [], set()
    checksums = np.zeros(1, np.uint64)
    for result in results:
        files.extend(result["files"])
        nonfinite.update(result["nonfinite"])
        checksums = checksums ^ np.frombuffer(result["checksums"], "<u8")
    return files, checksums.tolist(), sorted(nonfinite)


def is_finite(array: np.ndarray) -> bool:
    """Whether an array holds no NaN and no infinity."""
    if not array.size or array.dtype.kind in "biu":
        return True
    if infinity := _HALF_INFINITY.get(name_of(array.dtype)):
        return bool((array.view(np.uint16) & 0x7FFF).max() < infinity)
    return bool(np.isfinite(array).all())


def _share_out(parts: Sequence[OwnPart]) -> list[list[OwnPart]]:
    """Group parts into files. The first file takes the per-rank state, and the first tensor with it."""
    files: list[list[OwnPart]] = []
    size = entries = 0
    for _, same in itertools.groupby(parts, lambda part: max(part.tensor, 0)):
        group = list(same)
        added = [entry.nbytes for part in group for entry in part.entries]
        if not files or size + sum(added) > MAX_FILE_BYTES or entries + len(added) > MAX_FILE_ENTRIES:
            files.append([])
            size = entries = 0
        files[-1].extend(group)
        size, entries = size + sum(added), entries + len(added)
    return files


def _order(part: OwnPart) -> tuple[bool, int]:
    """Arrays of whole blocks go first, where no other puts them out of step."""
    return any(entry.nbytes % BLOCK_BYTES for entry in part.entries), header.alignment_order(part.entries[0])


class _Stream:
    """The bytes of one file, gathered into a small buffer and checksummed on their way out."""

    def __init__(self, parts: Sequence[OwnPart], metadata: Mapping[str, str], sums: list[int]) -> None:
        self._parts = sorted(parts, key=_order)
        self._sums = sums
        self._buffer = aligned_empty([2 * _CHUNK_BYTES], DTYPES["uint8"]).data
        self._filled = 0
        self.table = bytearray()
        self.nonfinite: set[str] = set()
        entries = [entry for part in self._parts for entry in part.entries]
        data = sum(entry.nbytes for entry in entries)
        boundary = BLOCK_BYTES if data >= _PADDED_FROM_BYTES else ALIGNMENT
        # The header gives the length of the table, which covers the header too.
        blocks, needed = 0, data // BLOCK_BYTES + 1
        while blocks < needed:
            blocks = needed
            table = HeaderEntry(TABLE, "uint8", (blocks, DIGEST_BYTES))
            self._header = header.encode([*entries, table], metadata, boundary)
            needed = -(-(len(self._header) + data) // BLOCK_BYTES)
        self.size = len(self._header) + data + blocks * DIGEST_BYTES

    def __iter__(self) -> Iterator[Bytes]:
        yield from self._add(np.frombuffer(self._header, np.uint8), DTYPES["uint8"], xxhash.xxh3_64(), "")
        for part in self._parts:
            yield from self._add_part(part)
        yield self._checksummed(self._filled)
        yield bytes(self.table)

    def _add_part(self, part: OwnPart) -> Iterable[Bytes]:
        for array, entry, cell in zip(part.fetch(), part.entries, part.cells, strict=True):
            digest = xxhash.xxh3_64(seed=cell)
            yield from self._add(array, DTYPES[entry.dtype], digest, part.key)
            self._sums[part.tensor] ^= digest.intdigest()

    def _add(
        self, array: np.ndarray, dtype: np.dtype[Any], digest: xxhash.xxh3_64, key: str
    ) -> Iterable[Bytes]:
        for index in chunk_indices(array.shape, _CHUNK_BYTES // dtype.itemsize):
            chunk = view(array, index)
            copy: np.ndarray = np.ndarray(chunk.shape, dtype, self._buffer, self._filled)
            copy[...] = chunk
            if key not in self.nonfinite and not is_finite(copy):
                self.nonfinite.add(key)
            digest.update(self._buffer[self._filled : self._filled + chunk.nbytes])
            self._filled += chunk.nbytes
            if self._filled >= _CHUNK_BYTES:
                whole = self._filled - self._filled % BLOCK_BYTES
                yield self._checksummed(whole)
                self._filled -= whole
                self._buffer[: self._filled] = self._buffer[whole : whole + self._filled]

    def _checksummed(self, length: int) -> memoryview:
        self.table += block_digests(self._buffer[:length])
        return self._buffer[:length]
