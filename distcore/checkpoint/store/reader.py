"""The interface through which any stored tensors are read."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self

import attrs
import numpy as np

from distcore.checkpoint.store.datafile import DataFile, Move, check_all, read_all
from distcore.checkpoint.store.documents import is_text
from distcore.checkpoint.store.folder import Folder
from distcore.checkpoint.store.header import DTYPES, HeaderEntry, stored_bytes
from distcore.checkpoint.store.problems import Invalid, Unsupported, brief
from distcore.checkpoint.store.progress import Progress, counter, silent
from distcore.checkpoint.store.slices import Box, chunk_indices, full_box, overlap, relative, shape_of, view
from distcore.errors import CheckpointError
from distcore.tensors.buffers import aligned_empty

MAX_NAME_LENGTH = 4096
_VERIFIED_BYTES = 16 << 20

Piece = tuple[DataFile, HeaderEntry, Box]
"""A stored array, and the part of a tensor that it holds."""
Fill = Callable[[np.ndarray], None]
"""Copies one box of a tensor into an array of its shape."""


@attrs.frozen
class TensorInfo:
    """A stored tensor."""

    shape: tuple[int, ...]
    dtype: str
    meaning: Any = attrs.field(default=None, hash=False)
    """As it was saved. Tensors may share the object, and a file may put any plain value here."""
    slices: int = 1
    """The number of pieces in which it is stored."""

    @property
    def nbytes(self) -> int:
        """The size of the whole tensor."""
        return stored_bytes(self.dtype, math.prod(self.shape))


class Reader(ABC):
    """An open checkpoint, ours or another library's. It never communicates, and threads may share it.

    Data files are opened when first needed, so damage to one is reported by the read that needs it.
    """

    format: str
    """``"distcore"``, or the name of another library's format, such as ``"safetensors"``."""
    id: str = ""
    """Differs from save to save, so ranks can tell that they opened the same one. Other formats have none."""
    per_rank: Sequence[str] = ()
    """The keys of which each saving rank stored its own; see `read_rank`."""
    world_size: int = 1
    """Of the job that saved."""
    meaning: Any = None
    """`Contents.meaning`, or the ``__metadata__`` of safetensors."""
    framework: str | None = None
    """Whose names and layouts another library's format has, if that is known."""

    def __init__(self, folder: Folder, path: str) -> None:
        self._folder = folder
        self.path = path
        self.tensors: dict[str, TensorInfo] = {}
        """By key, aliases included."""
        self.aliases: dict[str, str] = {}
        """The keys that share another key's tensor."""
        self.values: dict[str, Any] = {}
        self.skipped: dict[str, str] = {}
        """The keys of objects that are not read, because that would run code, each with its class."""

    @property
    def has_checksums(self) -> bool:
        """Whether `verify`, which has run, would have noticed a changed value."""
        return self.format == "distcore"

    @property
    def nbytes(self) -> int:
        """The size of all stored tensors."""
        return sum(info.nbytes for key, info in self.tensors.items() if key not in self.aliases)

    def read(self, key: str, box: Sequence[slice] = (), *, out: np.ndarray | None = None) -> np.ndarray:
        """Return a box of a tensor, by default all of it, reading little else and verifying what is read.

        `out` receives it without a copy in between. It has the box's shape and any strides, and values are
        cast to its dtype. After an error it may be partly filled, though never with damaged values.
        """
        info = self.tensors[key]
        shape = shape_of(box := full_box(info.shape, box))
        # Finding the data checks it against the files, so a false manifest cannot cause a huge allocation.
        fill = self._locate(self.aliases.get(key, key), box) if math.prod(shape) else None
        if out is None:
            out = aligned_empty(shape, DTYPES[info.dtype])
        if fill is not None:
            fill(out)
        return out

    def check(self, parts: Iterable[tuple[str, Sequence[slice]]]) -> None:
        """Raise what `read` would for any of these boxes of tensors.

        From an object store they are downloaded together, and kept in a temporary file for `read`.
        """
        ranges: dict[DataFile, list[tuple[int, int]]] = {}
        for key, given in parts:
            box = full_box(self.tensors[key].shape, given)
            if not math.prod(shape := shape_of(box)):
                continue
            fill = self._locate(self.aliases.get(key, key), box)
            if isinstance(fill, Pieces):
                for file, moves in fill.plan(np.broadcast_to(False, shape)):
                    ranges.setdefault(file, []).extend(move[:2] for move in moves)
            else:  # Only decoding it shows whether it can be decoded.
                self.read(key, box)
        check_all(ranges)

    def keep_downloads(self) -> None:
        """From now on, keep all that comes from an object store for the next read, or else raise."""
        if self._folder.remote:
            self._folder.cache.is_required = True

    def prefetch(self) -> None:  # noqa: B027
        """Say that everything is about to be read, so that an object store can send it all at once."""

    def nests(self) -> Mapping[str, Callable[[], Any]]:
        """Return a way to get each part of another library's file as one value, if it keeps containers."""
        return {}

    def read_rank(self, key: str, rank: int) -> Any:
        """Return the array or plain value that one of the saving ranks stored under a per-rank key."""
        raise KeyError(key)

    def check_files(self, rank: int = 0, world_size: int = 1) -> None:  # noqa: B027
        """Raise unless every file is there and has the right length, or one rank's share of the files.

        This reads no data. Safetensors are checked when they are opened.
        """

    def verify(self, progress: Progress = silent) -> list[str]:
        """Read everything, and return one message for each damaged file, or else for any other flaw."""
        own = {key: info for key, info in self.tensors.items() if key not in self.aliases}
        advance = counter(progress, self.nbytes)
        problems: dict[str, None] = {}
        for key, info in own.items():
            try:
                for index in chunk_indices(info.shape, _VERIFIED_BYTES // DTYPES[info.dtype].itemsize):
                    advance(self.read(key, index).nbytes)
            except CheckpointError as error:
                problems[str(error)] = None
        return list(problems)

    def close(self) -> None:
        """Close the files."""
        self._folder.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @abstractmethod
    def _locate(self, key: str, box: Box) -> Fill:
        """Find a box of a tensor, which is not empty."""

    def _claim(self, key: str) -> str:
        """Return a new key of another library's file, once it is known to be usable."""
        if key in self.tensors or key in self.values:
            raise Unsupported(f"two of its parts are both named {brief(key)}. Save them under other names")
        if len(key) > MAX_NAME_LENGTH or not is_text(key):
            raise Invalid(f"the name {brief(key)} is not text of up to {MAX_NAME_LENGTH} characters")
        return key


@attrs.frozen
class Pieces:
    """A `Fill` for a box of a tensor that is stored as plain arrays."""

    pieces: Sequence[Piece]
    box: Box

    def __call__(self, out: np.ndarray) -> None:
        # Moving data pushes the interpreter out of the processor's cache, so all is planned first.
        read_all(self.plan(out))

    def plan(self, out: np.ndarray) -> list[tuple[DataFile, list[Move]]]:
        """Return the reads from each file that fill an array."""
        plans: dict[DataFile, list[Move]] = {}
        for file, entry, stored in self.pieces:
            common = overlap(self.box, stored)
            target = view(out, relative(common, self.box))
            plans.setdefault(file, []).extend(file.plan(entry, relative(common, stored), target))
        return list(plans.items())
