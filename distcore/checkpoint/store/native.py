"""Reading a distcore checkpoint."""

import bisect
import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import xxhash

from distcore.checkpoint.store import documents, names
from distcore.checkpoint.store.datafile import DataFile, check_all, checked_size
from distcore.checkpoint.store.folder import TRANSFERS, Folder, in_parallel
from distcore.checkpoint.store.header import DTYPES
from distcore.checkpoint.store.manifest import Manifest, StoredFile, StoredTensor
from distcore.checkpoint.store.problems import DamagedError, brief, error_context
from distcore.checkpoint.store.progress import Progress, counter, silent
from distcore.checkpoint.store.reader import Fill, Piece, Pieces, Reader, TensorInfo
from distcore.checkpoint.store.slices import Box, cells_within, full_box, shape_of
from distcore.errors import ArgumentError, CheckpointError


class CheckpointReader(Reader):
    """A directory with a manifest."""

    format = "distcore"

    def __init__(self, folder: Folder, manifest: Manifest) -> None:
        super().__init__(folder, folder.locate())
        self._manifest = manifest
        self._positions = {tensor.key: index for index, tensor in enumerate(manifest.tensors)}
        self._files: dict[str, DataFile] = {}
        self._threads = TRANSFERS if folder.remote else 1
        stored = {t.key: TensorInfo(t.shape, t.dtype, t.meaning, len(t.writers)) for t in manifest.tensors}
        self.tensors = stored | {alias: stored[key] for alias, key in manifest.aliases.items()}
        self.id, self.world_size, self.meaning = manifest.id, manifest.world_size, manifest.meaning
        self.aliases, self.values, self.per_rank = manifest.aliases, manifest.values, manifest.per_rank

    def read_rank(self, key: str, rank: int) -> Any:
        if rank not in range(self.world_size):
            raise ArgumentError(
                f"{self.path} was saved by {self.world_size} ranks, so it has no rank {rank}."
            )
        file, name = self._open(self._manifest.files[rank][0]), names.per_rank_name(key)
        if name in file.metadata:
            with error_context(file.path):
                text = b'{"value":%s}' % file.metadata[name].encode(errors="replace")
                return documents.decode_value(documents.parse(text)["value"])
        if name not in file.entries:
            raise file.damaged(f"it lacks {brief(name)}")
        entry = file.entries[name]
        out = np.empty(entry.shape, DTYPES[entry.dtype])
        if out.size:
            file.read(entry, out)
        return out

    def prefetch(self) -> None:
        if self._folder.remote:
            self._open_all(self._records())
            check_all({file: file.ranges() for file in self._files.values()})

    def check_files(self, rank: int = 0, world_size: int = 1) -> None:
        share = self._records()[rank::world_size]
        self._folder.map(lambda record: checked_size(self._folder, record.name, record), share)

    def verify(self, progress: Progress = silent) -> list[str]:
        advance = counter(progress, self.nbytes)
        try:
            self._folder.map(self._check_apart_from_slices, self._records())
            for index, tensor in enumerate(self._manifest.tensors):
                self._check_tensor(index, tensor, advance)
        except CheckpointError as first:
            return self._damaged_files(progress) or [str(first)]
        return []

    def _check_apart_from_slices(self, record: StoredFile) -> None:
        self._open(record)
        for key in () if record.first_tensor else self.per_rank:
            self.read_rank(key, record.writer)

    def _check_tensor(self, index: int, tensor: StoredTensor, advance: Callable[[int], None]) -> None:
        def checksum_of(cell: tuple[int, Box]) -> int:
            file, entry, _ = self._piece(self._record(index, tensor.writers[cell[0]]), tensor, cell[1])
            digest = xxhash.xxh3_64(seed=cell[0])
            for chunk in file.chunks(entry.offset, entry.offset + entry.nbytes):
                digest.update(chunk)
                advance(len(chunk))
            return digest.intdigest()

        cells = list(cells_within(tensor.grid, full_box(tensor.shape))) if tensor.writers else []
        checksum = functools.reduce(operator.xor, in_parallel(checksum_of, cells, self._threads), 0)
        if checksum != tensor.checksum:
            where = self._folder.locate(names.MANIFEST)
            raise DamagedError(f"{brief(tensor.key)} does not match its checksum in {where}.")

    def _damaged_files(self, progress: Progress) -> list[str]:
        advance = counter(progress, sum(record.size for record in self._records()))

        def problem_of(record: StoredFile) -> str | None:
            try:
                self._open(record).check(0, record.size)
            except CheckpointError as error:
                return str(error)
            finally:
                advance(record.size)
            return None

        return list(filter(None, in_parallel(problem_of, self._records(), self._threads)))

    def _locate(self, key: str, box: Box) -> Fill:
        index = self._positions[key]
        tensor = self._manifest.tensors[index]
        cells = cells_within(tensor.grid, box)
        found = [(self._record(index, tensor.writers[cell]), stored) for cell, stored in cells]
        self._open_all([record for record, _ in found])
        return Pieces([self._piece(record, tensor, stored) for record, stored in found], box)

    def _records(self) -> list[StoredFile]:
        return [record for own in self._manifest.files.values() for record in own]

    def _record(self, index: int, writer: int) -> StoredFile:
        own = self._manifest.files[writer]
        return own[bisect.bisect_right(own, index, key=lambda file: file.first_tensor) - 1]

    def _piece(self, record: StoredFile, tensor: StoredTensor, box: Box) -> Piece:
        file, name = self._open(record), names.slice_name(tensor.key, box)
        entry = file.entries.get(name)
        if entry is None or (entry.dtype, entry.shape) != (tensor.dtype, shape_of(box)):
            raise file.damaged(
                f"it lacks the {tensor.dtype} slice {brief(name)}, which {names.MANIFEST} lists"
            )
        return file, entry, box

    def _open_all(self, records: list[StoredFile]) -> None:
        if closed := {record.name: record for record in records if record.name not in self._files}:
            self._folder.map(self._open, list(closed.values()))

    def _open(self, record: StoredFile) -> DataFile:
        if record.name not in self._files:
            self._files[record.name] = DataFile(self._folder, record.name, record)
        return self._files[record.name]
