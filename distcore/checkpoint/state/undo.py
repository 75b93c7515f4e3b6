"""Putting back what a load has changed, if it then fails, and remembering what could not be put back."""

import contextlib
import math
import shutil
import tempfile
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from typing import IO, Any

import numpy as np

from distcore.backend.checkpoints import Cell, Opaque
from distcore.checkpoint.state.places import Place
from distcore.checkpoint.state.walk import UNCHANGED, Item, describe
from distcore.checkpoint.store import DTYPES, Box, values
from distcore.checkpoint.store.slices import chunk_indices, shape_of, view
from distcore.errors import CheckpointError

IN_MEMORY_BYTES = 32 << 20
"""Old tensors of this size in all are always kept."""
ON_DISK_BYTES = 4 << 30
"""The most that is kept in a temporary file, of tensors that change before an object may refuse its state."""

_CHUNK_ELEMENTS = 1 << 18

_partly_loaded: dict[Hashable, Item] = {}
"""What failed loads have changed for good. The items stay alive, so that nothing else gets their identity."""


def _identity(item: Item) -> Hashable:
    if isinstance(item.node, Cell):
        return item.node.identity
    return None if item.owner is None else id(item.owner)


def check_whole(item: Item) -> None:
    """Refuse to save what a failed load has left changed."""
    if _partly_loaded and _identity(item) in _partly_loaded:
        raise CheckpointError(
            f"A load that failed has changed {describe(item.name)}, so the state is partly loaded, and "
            "nothing was saved. Load a checkpoint into it first, or build it anew."
        )


def mark_loaded(items: Iterable[Item]) -> None:
    """Note that a load has succeeded."""
    for item in items if _partly_loaded else ():
        _partly_loaded.pop(_identity(item), None)


class Undo:
    """The old contents of one rank's target."""

    def __init__(self) -> None:
        self.keeps_all = True
        """Whether every rank can put back every tensor."""
        self._file = tempfile.SpooledTemporaryFile(IN_MEMORY_BYTES)  # noqa: SIM115
        self._kept: Collection[Item] = ()
        self._tensors: list[tuple[Callable[[], Any], Item | None]] = []
        self._others: list[tuple[Callable[[], Any], Item | None]] = []

    def reserve(self, sizes: Mapping[Item, int], at_risk: Collection[Item]) -> bool:
        """Keep all tensors if they are small, or else those that a refusal may follow. Say if that is all."""
        if sum(sizes.values()) <= IN_MEMORY_BYTES:
            self._kept = sizes
        elif (nbytes := sum(sizes.get(item, 0) for item in at_risk)) <= IN_MEMORY_BYTES or nbytes <= _room():
            self._kept = at_risk
        return self.keeps(sizes)

    def keeps(self, items: Iterable[Item]) -> bool:
        """Whether these cells can be put back."""
        return all(item in self._kept or item.node.backup or not item.node.is_mutable for item in items)

    def add(self, restore: Callable[[], Any], item: Item | None = None) -> None:
        """Have a function called when the load is undone."""
        self._others.append((restore, item))

    def keep_tensor(self, item: Item, place: Place) -> None:
        """Call this just before a cell is filled."""
        cell = item.node
        if cell.backup is not None:
            self._tensors.append((cell.backup(), item))
        elif cell.is_mutable and item not in self._kept:
            self._tensors.append((_cannot_restore, item))
        elif cell.is_mutable:
            old = _Copy(self._file, item.name, place)

            def restore() -> None:
                value = place.fill(old)
                if not cell.in_place or item.result is not UNCHANGED:
                    cell.put(value)

            self._tensors.append((restore, item))

    def close(self) -> None:
        """Drop the old contents."""
        self._file.close()

    def run(self) -> bool:
        """Put everything back, and return whether that succeeded."""
        is_whole = True
        # Tensors come first, since the state of an object may refer to them.
        for restore, item in (*reversed(self._tensors), *reversed(self._others)):
            try:
                restore()
            except Exception:
                is_whole = False
                if item is not None and _identity(item) is not None:
                    _partly_loaded[_identity(item)] = item
        return is_whole


def backup(node: Opaque) -> Callable[[], Any]:
    """Return a function that gives an object the state that it has now."""
    if node.backup is not None:
        return node.backup()
    with contextlib.suppress(Exception):  # A new object may have no state to give yet.
        old = values.copied(node.get())
        return lambda: node.put(old)
    return _cannot_restore


def _cannot_restore() -> None:
    raise CheckpointError("Its old state was not kept.")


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
