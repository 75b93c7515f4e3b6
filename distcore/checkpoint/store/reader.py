"""The interface through which any stored tensors are read."""

import difflib
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self

import attrs
import numpy as np

from distcore.checkpoint.store.contents import TensorInfo
from distcore.checkpoint.store.datafile import DataFile, Move, check_all, read_all
from distcore.checkpoint.store.files import Folder
from distcore.checkpoint.store.header import DTYPES, HeaderEntry
from distcore.checkpoint.store.problems import brief
from distcore.checkpoint.store.progress import Progress, silent
from distcore.checkpoint.store.slices import Box, checked_box, relative, shape_of, view
from distcore.errors import ArgumentError, CheckpointError
from distcore.tensors.buffers import aligned_empty

Piece = tuple[DataFile, HeaderEntry, Box]
"""A stored array, and the part of a tensor that it holds."""
Fill = Callable[[np.ndarray], None]
"""Copies one box of a tensor into an array of its shape."""


class Reader(ABC):
    """An open checkpoint, ours or another library's. It never communicates, and threads may share it.

    Data files are opened when first needed, so damage to one is reported by the read that needs it.
    """

    format: str
    """``"distcore"``, or the name of another library's format, such as ``"safetensors"``."""
    id: str = ""
    """Differs from save to save, so ranks can tell that they opened the same one. Other formats have none."""
    tensors: Mapping[str, TensorInfo]
    """By key, aliases included."""
    aliases: Mapping[str, str] = {}
    """The keys that share another key's tensor."""
    values: Mapping[str, Any] = {}
    per_rank: Sequence[str] = ()
    """The keys of which each saving rank stored its own; see `read_rank`."""
    world_size: int = 1
    """Of the job that saved."""
    meaning: Any = None
    """`Contents.meaning`, or the ``__metadata__`` of safetensors."""
    framework: str | None = None
    """Whose names and layouts another library's format has, if that is known."""
    skipped: Mapping[str, str] = {}
    """The keys of objects that are not read, because that would run code, each with its class."""

    def __init__(self, folder: Folder, path: str) -> None:
        self._folder = folder
        self.path = path

    @property
    def has_checksums(self) -> bool:
        """Whether `verify` notices a changed value."""
        return self.format == "distcore"

    def read(self, key: str, box: Sequence[slice] = (), *, out: np.ndarray | None = None) -> np.ndarray:
        """Return a box of a tensor, by default all of it, reading little else and verifying what is read.

        `out` receives it without a copy in between. It has the box's shape and any strides, and values are
        cast to its dtype. After an error it may be partly filled, though never with damaged values.
        """
        info = self.tensors.get(key)
        if info is None:
            raise self._unknown("tensor", key, list(self.tensors))
        box = checked_box(box, info.shape)
        shape = shape_of(box)
        if out is not None and not (
            isinstance(out, np.ndarray) and out.shape == shape and out.flags.writeable
        ):
            raise ArgumentError(
                f"To read this part of {key!r}, `out` must be a writable array of shape {shape}."
            )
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
            box = checked_box(given, self.tensors[key].shape)
            if not math.prod(shape := shape_of(box)):
                continue
            fill = self._locate(self.aliases.get(key, key), box)
            if isinstance(fill, Pieces):
                for file, moves in fill.plan(np.broadcast_to(False, shape)):
                    ranges.setdefault(file, []).extend(move[:2] for move in moves)
            else:  # Only decoding it shows whether it can be decoded.
                self.read(key, box)
        check_all(ranges)

    def prefetch(self) -> None:  # noqa: B027
        """Say that everything is about to be read, so that an object store can send it all at once."""

    def nests(self) -> Mapping[str, Callable[[], Any]]:
        """Return a way to get each part of another library's file as one value, if it keeps containers."""
        return {}

    def read_rank(self, key: str, rank: int) -> Any:
        """Return the array or plain value that one of the saving ranks stored under a per-rank key."""
        raise self._unknown("per-rank state", key, self.per_rank)

    def check_files(self, rank: int = 0, world_size: int = 1) -> None:  # noqa: B027
        """Raise unless every file is there and has the right length, or one rank's share of the files.

        This reads no data. Safetensors are checked when they are opened.
        """

    @abstractmethod
    def verify(self, progress: Progress = silent) -> list[str]:
        """Read everything, and return one message for each damaged file, or else for any other flaw."""

    def close(self) -> None:
        """Close the files."""
        self._folder.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _locate(self, key: str, box: Box) -> Fill:
        """Find a box of a tensor, which is not empty. Formats that hold plain arrays give `_pieces`."""
        return Pieces(self._pieces(key, box), box)

    def _pieces(self, key: str, box: Box) -> list[Piece]:
        """Return the stored arrays that share elements with a box of a tensor."""
        raise NotImplementedError

    def _unknown(self, kind: str, key: str, known: Sequence[str]) -> CheckpointError:
        nearest = difflib.get_close_matches(str(key)[:200], [name[:200] for name in known[:10_000]], n=1)
        hint = f" Did you mean {brief(nearest[0])}?" if nearest else ""
        return CheckpointError(f"{self.path} has no {kind} {brief(key)}.{hint}")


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


def overlap(first: Box, second: Box) -> Box:
    """Return what two boxes that meet have in common."""
    return tuple(
        [slice(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(first, second, strict=True)]
    )
