"""Putting back what a load has changed, if it then fails."""

import contextlib
import math
import shutil
import tempfile
from collections.abc import Callable, Collection, Mapping
from typing import IO, Any

import numpy as np

from distcore.backend.checkpoints import Opaque
from distcore.checkpoint.state import values
from distcore.checkpoint.state.places import Place
from distcore.checkpoint.state.walk import UNCHANGED, Item
from distcore.checkpoint.store import DTYPES, Box
from distcore.checkpoint.store.slices import chunk_indices, shape_of, view
from distcore.errors import CheckpointError

IN_MEMORY_BYTES = 32 << 20
"""Old tensors of this size in all are always kept."""
ON_DISK_BYTES = 4 << 30
"""The most that is kept in a temporary file, of tensors that change before an object may refuse its state."""

_CHUNK_ELEMENTS = 1 << 18


class Undo:
    """The old contents of one rank's target."""

    def __init__(self) -> None:
        self.is_complete = True
        """Whether all that has been changed can be put back."""
        self._file = tempfile.SpooledTemporaryFile(IN_MEMORY_BYTES)  # noqa: SIM115
        self._kept: Collection[Item] = ()
        self._tensors: list[Callable[[], Any]] = []
        self._others: list[Callable[[], Any]] = []

    def reserve(self, sizes: Mapping[Item, int], at_risk: Collection[Item]) -> None:
        """Choose the tensors to keep: all if they are small, or else those that a refusal may follow."""
        if sum(sizes.values()) <= IN_MEMORY_BYTES:
            self._kept = sizes
        elif (nbytes := sum(sizes.get(item, 0) for item in at_risk)) <= IN_MEMORY_BYTES or nbytes <= _room():
            self._kept = at_risk

    def add(self, restore: Callable[[], Any]) -> None:
        """Have a function called when the load is undone."""
        self._others.append(restore)

    def keep_tensor(self, item: Item, place: Place) -> None:
        """Call this just before a cell is filled."""
        cell = item.node
        if cell.backup is not None:
            self._tensors.append(cell.backup())
        elif cell.is_mutable and item not in self._kept:
            self.is_complete = False
        elif cell.is_mutable:
            old = _Copy(self._file, item.name, place)

            def restore() -> None:
                value = place.fill(old)
                if not cell.in_place or item.result is not UNCHANGED:
                    cell.put(value)

            self._tensors.append(restore)

    def close(self) -> None:
        """Drop the old contents."""
        self._file.close()

    def run(self) -> None:
        """Put everything back. Tensors come first, since the state of an object may refer to them."""
        for restore in (*reversed(self._tensors), *reversed(self._others)):
            try:
                restore()
            except Exception:
                self.is_complete = False


def backup(node: Opaque) -> Callable[[], Any]:
    """Return a function that gives an object the state that it has now."""
    if node.backup is not None:
        return node.backup()
    with contextlib.suppress(Exception):  # A new object may have no state to give yet.
        old = values.copied(node.get())
        return lambda: node.put(old)
    return _cannot_restore


def _cannot_restore() -> None:
    raise CheckpointError("The object gave no state before the load.")


def _room() -> int:
    with contextlib.suppress(OSError):
        return min(ON_DISK_BYTES, shutil.disk_usage(tempfile.gettempdir()).free // 2)
    return 0


class _Copy:
    """This rank's part of a tensor, as a source. Zeros, such as a new optimizer's, take no room."""

    def __init__(self, file: IO[bytes], name: str, place: Place) -> None:
        self._file = file
        self.shape, self.dtype = place.shape, place.dtype
        self._offsets: dict[str, list[int | None]] = {}
        try:
            for box in place.boxes:
                if math.prod(shape_of(box)) and repr(box) not in self._offsets:
                    array = place.fetch(box)
                    chunks = chunk_indices(array.shape, _CHUNK_ELEMENTS)
                    self._offsets[repr(box)] = [self._write(view(array, index)) for index in chunks]
        except OSError as error:
            raise CheckpointError(
                f"Could not keep the old value of {name!r} during the load: {error}. Set TMPDIR to a "
                "directory with more room."
            ) from None

    def read(self, box: Box, out: np.ndarray) -> None:
        chunks = chunk_indices(out.shape, _CHUNK_ELEMENTS)
        for index, offset in zip(chunks, self._offsets[repr(box)], strict=True):
            part = view(out, index)
            self._file.seek(offset or 0)
            data = bytes(part.nbytes) if offset is None else self._file.read(part.nbytes)
            part[...] = np.frombuffer(data, DTYPES[self.dtype]).reshape(part.shape)

    def _write(self, chunk: np.ndarray) -> int | None:
        data = np.ascontiguousarray(chunk).reshape(-1).view(np.uint8)
        if not data[:64].any() and not data.max():
            return None
        offset = self._file.tell()
        self._file.write(data.data)
        return offset
