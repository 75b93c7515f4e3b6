"""What is to be saved, and working out from it the manifest and one rank's share of the data."""

import functools
import itertools
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import attrs
import numpy as np
import xxhash

from distcore.checkpoint.store import documents, header, names
from distcore.checkpoint.store.header import DTYPES, HeaderEntry, name_of
from distcore.checkpoint.store.manifest import encode
from distcore.checkpoint.store.planning import assign, item_size
from distcore.checkpoint.store.problems import Invalid, brief
from distcore.checkpoint.store.slices import Box, Slices, box_at, cells_within, relative, shape_of
from distcore.errors import ArgumentError, CheckpointError
from distcore.tensors.buffers import ALIGNMENT, aligned_empty

_FILE_ENTRY_BYTES = 200
"""About what each writer's file adds to the manifest."""


@attrs.frozen(eq=False)
class TensorToSave:
    """A tensor of the whole job. All ranks describe it alike, also those that hold none of it."""

    shape: tuple[int, ...]
    dtype: str
    """A name in `DTYPES`."""
    slices: Slices
    fetch: Callable[[Box], np.ndarray]
    """Returns one of this rank's slices, without padding. It may be a view with any strides.

    It is called on the thread that asked for the save, at most once per slice and only for slices that this
    rank writes, so it must not communicate. Each array is dropped before the next is asked for.
    """
    meaning: Any = None
    """A plain value that the manifest keeps with the tensor."""


@attrs.frozen(eq=False)
class Contents:
    """Everything in a checkpoint. Each key names one thing, and all ranks give the same keys."""

    tensors: Mapping[str, TensorToSave] = attrs.field(factory=dict)
    aliases: Mapping[str, str] = attrs.field(factory=dict)
    """Further keys for tensors, such as tied weights, each mapped to a key of `tensors`."""
    values: Mapping[str, Any] = attrs.field(factory=dict)
    """Plain values, as `values.encode` gives them. Rank 0's are stored."""
    per_rank: Mapping[str, Any] = attrs.field(factory=dict)
    """Small NumPy arrays or plain values of which each rank stores its own, such as random state."""
    meaning: Any = None
    """A plain value about the checkpoint as a whole. Rank 0's is stored."""


class OwnPart(NamedTuple):
    """One array in this rank's memory, and the pieces of it that this rank writes."""

    tensor: int
    """The position of its tensor in the manifest, or -1 for per-rank state."""
    key: str
    fetch: Callable[[], Sequence[np.ndarray]]
    """Returns the pieces."""
    entries: Sequence[HeaderEntry]
    cells: Sequence[int]
    """The position of each piece in its tensor's grid."""


class Outline:
    """A save, before anything is written. It keeps copies of the plain values."""

    def __init__(self, contents: Contents, rank: int, world_size: int) -> None:
        for key in (*contents.tensors, *contents.aliases, *contents.values, *contents.per_rank):
            if not documents.is_text(key):
                raise ArgumentError(f"The key {brief(key)} is not a string of Unicode text.")
        # Ranks may list the same keys in different orders, as when they come from a set.
        keys = sorted(contents.tensors)
        tensors = [contents.tensors[key] for key in keys]
        plan = assign(
            [(t.slices, _checked_item(k, t)) for k, t in zip(keys, tensors, strict=True)], world_size
        )
        texts = [repr(tensor.meaning) for tensor in tensors]
        meanings = dict(zip(texts, tensors, strict=True))  # A large model has few distinct ones.
        numbers = {text: number for number, text in enumerate(meanings)}
        self.tensors: list[dict[str, Any]] = [
            {
                "key": key,
                "dtype": tensor.dtype,
                "shape": tensor.shape,
                "slices": placement.grid,
                "writers": placement.writers,
                "meaning": numbers[text],
                "checksum": "0" * 16,
            }
            for key, tensor, text, placement in zip(keys, tensors, texts, plan.placements, strict=True)
        ]
        self.body: dict[str, Any] = {
            "world_size": world_size,
            "tensors": self.tensors,
            "writers": [ranks.tolist() for ranks in plan.writers],
            "aliases": dict(sorted(contents.aliases.items())),
            "per_rank": sorted(contents.per_rank),
        }
        """The manifest, but for what only writing tells."""
        shared = documents.dumps([self.body, sorted(contents.values)])
        self.digest = xxhash.xxh3_64_hexdigest(shared)
        """Equal on ranks that agree on what is saved."""
        own = {
            "values": {key: _encoded(key, value) for key, value in contents.values.items()},
            "meanings": [_encoded("a meaning", tensor.meaning) for tensor in meanings.values()],
            "meaning": _encoded("the meaning", contents.meaning),
        }
        self.body |= own
        _check_size(len(shared) + len(documents.dumps(own)) + world_size * _FILE_ENTRY_BYTES)

        mine = [np.flatnonzero(ranks == rank).tolist() for ranks in plan.writers]
        self.parts: list[OwnPart] = []
        self.metadata: dict[str, str] = {}
        """This rank's own plain values."""
        for key, value in contents.per_rank.items():
            self._add_per_rank(key, value)
        for index, (grid, writers) in enumerate(plan.placements):
            if mine[writers]:
                pieces = [(cell, box_at(grid, cell)) for cell in mine[writers]]
                self.parts.extend(_parts(index, keys[index], tensors[index], pieces))

    def manifest(
        self, save_id: str, files: list[dict[str, Any]], checksums: Sequence[int], nonfinite: list[str]
    ) -> bytes:
        """Return the manifest's text, now that the data is written."""
        for tensor, checksum in zip(self.tensors, checksums, strict=True):
            tensor["checksum"] = f"{checksum:016x}"
        written = {"files": files, "nonfinite": nonfinite, "saved_at": time.time_ns() // 1000}
        text = encode(save_id, self.body | written)
        _check_size(len(text))
        return text

    def summary(self) -> dict[str, str]:
        """Say what each key is, to show how ranks disagree."""
        return {
            **{t["key"]: f"{t['dtype']} of shape {t['shape']}" for t in self.tensors},
            **{alias: f"an alias of {key!r}" for alias, key in self.body["aliases"].items()},
            **dict.fromkeys(self.body["values"], "a plain value"),
            **dict.fromkeys(self.body["per_rank"], "per-rank state"),
        }

    def snapshot(self) -> None:
        """Copy the data, so that its owner may change it."""
        # NumPy asks for huge pages only for a large allocation, and page faults cost more than the copying.
        sizes = [entry.nbytes + -entry.nbytes % ALIGNMENT for part in self.parts for entry in part.entries]
        memory = aligned_empty([sum(sizes)], DTYPES["uint8"])
        offsets = itertools.accumulate(sizes, initial=0)
        for number, part in enumerate(self.parts):
            copies = [np.ndarray(e.shape, DTYPES[e.dtype], memory, next(offsets)) for e in part.entries]
            for copy, piece in zip(copies, part.fetch(), strict=True):
                copy[...] = piece
            self.parts[number] = part._replace(fetch=copies.copy)

    def _add_per_rank(self, key: str, value: Any) -> None:
        name = names.per_rank_name(key)
        if not isinstance(value, np.ndarray | np.generic):
            self.metadata[name] = documents.dumps(_encoded(key, value)).decode()
            return
        array = np.asarray(value)
        item_size(key, array.dtype.name)
        self.parts.append(
            OwnPart(-1, key, [array].copy, [HeaderEntry(name, array.dtype.name, array.shape)], [0])
        )


def _encoded(what: str, value: Any) -> Any:
    try:
        return documents.encode_value(value)
    except Invalid as problem:
        raise ArgumentError(f"A checkpoint cannot hold {brief(what)}: {problem}.") from None


def _checked_item(key: str, tensor: TensorToSave) -> int:
    try:
        header.checked_shape(list(tensor.shape), key)
    except Invalid as problem:
        raise ArgumentError(f"Cannot save: {problem}.") from None
    return item_size(key, tensor.dtype)


def _check_size(size: int) -> None:
    if size > documents.MAX_DOCUMENT_BYTES:
        raise ArgumentError(
            f"The manifest would take {size >> 20} MiB, and the limit is "
            f"{documents.MAX_DOCUMENT_BYTES >> 20} MiB. Save large plain values as arrays."
        )


def _parts(index: int, key: str, tensor: TensorToSave, pieces: list[tuple[int, Box]]) -> Iterator[OwnPart]:
    """Group a rank's pieces by the slice in memory that they come from."""
    slices: dict[int, tuple[Box, list[tuple[int, Box]]]] = {}
    for cell, box in pieces:
        ((parent, held),) = cells_within(tensor.slices.grid, box)
        slices.setdefault(parent, (held, []))[1].append((cell, box))
    for held, inside in slices.values():
        boxes = [box for _, box in inside]
        entries = [HeaderEntry(names.slice_name(key, box), tensor.dtype, shape_of(box)) for box in boxes]
        fetch = functools.partial(_fetch, key, tensor, held, boxes)
        yield OwnPart(index, key, fetch, entries, [cell for cell, _ in inside])


def _fetch(key: str, tensor: TensorToSave, held: Box, boxes: list[Box]) -> list[np.ndarray]:
    array = np.asarray(tensor.fetch(held))
    if array.shape != shape_of(held) or name_of(array.dtype) != tensor.dtype:
        raise CheckpointError(
            f"The slice {names.slice_name(key, held)!r} should be {tensor.dtype} of shape {shape_of(held)}, "
            f"but it is {array.dtype} of shape {array.shape}."
        )
    return [array if box == held else array[relative(box, held)] for box in boxes]
