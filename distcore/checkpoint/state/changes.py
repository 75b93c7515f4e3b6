"""Whether a state differs from a checkpoint, whatever the mesh that saved it."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import xxhash

from distcore.backend.checkpoints import PENDING
from distcore.checkpoint.state.meaning import StateSummary
from distcore.checkpoint.state.saving import digest
from distcore.checkpoint.store import Box, CheckpointGroup, Contents, Reader
from distcore.checkpoint.store.outline import Outline
from distcore.checkpoint.store.slices import box_at, chunk_indices, full_box, shape_of, view
from distcore.runtime.training.epochs import epoch_of
from distcore.runtime.training.positions import KIND

_CHUNK_ELEMENTS = 1 << 22


class Comparison:
    """This rank's share of a state, key by key.

    A generator that has moved on is no change, since the step's work does not depend on it. A feed has
    changed only if it has ended a pass.
    """

    def __init__(self, group: CheckpointGroup, contents: Contents) -> None:
        self._group, self._contents = group, contents
        self._meanings = contents.meaning["keys"] | {k: t.meaning or {} for k, t in contents.tensors.items()}
        # Plain values come first, since they need no reading.
        self._keys = [*contents.values, *contents.aliases, *contents.per_rank, *contents.tensors]
        self._boxes: dict[str, list[Box]] = {key: [] for key in contents.tensors}
        self._fetches: dict[str, list[Callable[[], Iterable[np.ndarray]]]] = {key: [] for key in self._boxes}
        outline = Outline(contents, group.rank, group.world_size)
        for part in (part for part in outline.parts if part.tensor >= 0):
            self._boxes[part.key] += [box_at(outline.tensors[part.tensor]["slices"], n) for n in part.cells]
            self._fetches[part.key].append(part.fetch)

    def fingerprints(self) -> dict[str, str]:
        """Return a hash for each key."""
        return {key: self._own(key) for key in self._keys}

    def differs(self, reference: Reader | Mapping[str, str]) -> bool:
        """Whether any key is absent from, or different in, a checkpoint or earlier `fingerprints`."""
        other = functools.partial(self._stored, reference) if isinstance(reference, Reader) else reference.get
        return any(self._own(key) != other(key) for key in self._keys)

    def lacking(self, reader: Reader) -> list[str]:
        """Return the keys that only a checkpoint has, apart from placeholders, inner parts and gradients."""
        summary = StateSummary.of(reader)
        return [
            key
            for key in sorted({*reader.tensors, *reader.values, *reader.per_rank}.difference(self._keys))
            if (meaning := summary.meaning(reader, key)).within is None
            and not (meaning.slot or "").startswith(PENDING)
            and reader.values.get(key, ...) not in (None, {}, (), [])
        ]

    def _own(self, key: str) -> str:
        contents = self._contents
        if self._meanings.get(key, {}).get("random"):
            return ""
        if key in contents.aliases:
            return self._own(contents.aliases[key])
        if tensor := contents.tensors.get(key):
            arrays = (array for fetch in self._fetches[key] for array in fetch())
            return _hash(tensor.dtype, tensor.shape, (chunk for array in arrays for chunk in _chunks(array)))
        return self._of_value(key, (contents.values if key in contents.values else contents.per_rank)[key])

    def _stored(self, reader: Reader, key: str) -> str | None:
        if key not in reader.tensors and key not in reader.values and key not in reader.per_rank:
            return None
        if self._meanings.get(key, {}).get("random"):
            return ""
        if info := reader.tensors.get(key):
            own = self._contents.aliases.get(key, key)
            if own not in self._boxes or self._contents.tensors[own].shape != info.shape:
                return None
            parts = (part for box in self._boxes[own] for part in _cut(box))
            return _hash(info.dtype, info.shape, (reader.read(key, part) for part in parts))
        if key in reader.values:
            return self._of_value(key, reader.values[key])
        is_same_job = reader.world_size == self._group.world_size
        return self._of_value(key, reader.read_rank(key, self._group.rank)) if is_same_job else None

    def _of_value(self, key: str, value: Any) -> str:
        if isinstance(value, np.ndarray):
            return _hash(value.dtype.name, value.shape, _chunks(value))
        is_position = self._meanings.get(key, {}).get("kind", "").startswith(KIND)
        return digest(epoch_of(value) if is_position else value)


def _chunks(array: np.ndarray) -> Iterator[np.ndarray]:
    return (view(array, index) for index in chunk_indices(array.shape, _CHUNK_ELEMENTS))


def _cut(box: Box) -> Iterator[Box]:
    for index in chunk_indices(shape := shape_of(box), _CHUNK_ELEMENTS):
        pairs = zip(box, full_box(shape, index), strict=True)
        yield tuple(slice(whole.start + cut.start, whole.start + cut.stop) for whole, cut in pairs)


def _hash(dtype: str, shape: tuple[int, ...], chunks: Iterable[np.ndarray]) -> str:
    found = xxhash.xxh3_128(f"{dtype} {tuple(shape)}".encode())
    for chunk in chunks:
        found.update(np.ascontiguousarray(chunk).reshape(-1).view(np.uint8).data)
    return found.hexdigest()
