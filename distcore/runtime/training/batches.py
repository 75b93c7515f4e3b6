"""Splitting a global batch between the replicas."""

import copy
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from distcore.backend import Training
from distcore.collectives.operands import HOST_VALUES
from distcore.errors import ArgumentError, offer
from distcore.runtime.sharded.sharder import Sharder
from distcore.runtime.training import sameness
from distcore.tensors.dtypes import host_array
from distcore.tensors.examples import PerExample, is_per_rank
from distcore.tensors.fields import TEXT, Field, map_fields, read_rows, unequal
from distcore.tensors.totals import note_batch

REMAINDERS = ("error", "pad", "drop")

_known: weakref.WeakKeyDictionary[Training, dict[Any, bool]] = weakref.WeakKeyDictionary()
"""See `read_rows`."""


class Batch:
    """A nest with one number of rows.

    Attributes:
        arrays: The tensors with those rows, by path.
        lists: The lists with one entry per example.
        rest: Scalars, text, and a loader's tensors with another first dimension. Every rank gets them whole.
    """

    def __init__(
        self, training: Training, tree: Any, examples: int | None = None, collated: bool = False
    ) -> None:
        """See `read_rows` for the last two arguments."""
        self._training = training
        self._root = Field(training.ops, tree)
        reading = read_rows(self._root, _known.setdefault(training, {}), examples, collated)
        if reading.misfits and not training.batches_look_whole:
            raise unequal(self._root)
        self.rows = int(reading.rows)
        self.lists = {field.path: _entries(field.value) for field in reading.lists}
        self.arrays = {field.path: self._admit(field) for field in reading.arrays}
        self.rest: dict[str, Any] = {}
        self._flat = [field.path for field in reading.misfits]
        self._collect(self._root)

    def dense(self) -> list[Any]:
        """Return the arrays and the scalars, in the order of the nest."""
        found = (
            (self.arrays | self.rest).get(field.path)
            for field in self._root.walk()
            if field.shape is not None or field.kind == "number"
        )
        return [each for each in found if isinstance(each, np.ndarray) or self._training.ops.is_tensor(each)]

    def without_first(self, rows: int) -> "Batch":
        """Return the batch from some row on."""
        if self._flat and rows:
            raise ArgumentError(
                f"shard_batches: the input is to resume within a batch, but {self._flat[0]} does not have "
                "its rows. Use the batch size from before the checkpoint until the pass ends."
            )
        rest = copy.copy(self)
        rest.rows = self.rows - rows
        rest.arrays = {path: tensor[rows:] for path, tensor in self.arrays.items()}
        rest.lists = {path: entries[rows:] for path, entries in self.lists.items()}
        return rest

    def resized(self, wanted: int) -> dict[str, Any]:
        """Drop rows of the arrays, or pad with copies of the first, which unlike zeros is valid input."""
        if self._flat and wanted != self.rows:
            raise ArgumentError(
                f"shard_batches: {self._flat[0]} does not have the batch's {self.rows} rows, so none can be "
                "added or dropped. Use drop_last=True and a batch size that divides."
            )
        return {path: self._resize(tensor, wanted) for path, tensor in self.arrays.items()}

    def assemble(
        self, arrays: Mapping[str, Any], lists: Mapping[str, list[Any]], real: np.ndarray, with_mask: bool
    ) -> Any:
        """Return the sharded batch from its placed arrays and its whole lists. `real` marks real rows."""
        note_batch(len(real))
        training, tensors = self._training, list(arrays.values())
        if with_mask:
            tensors.append(training.shard_rows(real.astype(np.float32)))
        if not real.all():
            tensors = training.mark_padding(tensors, real)
        placed = dict(zip(arrays, tensors, strict=False))
        training.mark_fields(placed)
        rows = own_rows(training, len(real))
        for path, entries in lists.items():
            if training.batches_look_whole:
                placed[path] = PerExample(map(self._place_within, entries), rows)
            else:
                placed[path] = [self._place_within(entries[row]) for row in rows]
        for path, value in self.rest.items():
            is_array = training.ops.is_tensor(value) or isinstance(value, np.ndarray)
            place = training.place_whole if path in self._flat else training.shard_rows
            placed[path] = place(value) if is_array else value
        tree = _rebuild(self._root, placed)
        return (tree, tensors[-1]) if with_mask else tree

    def _place_within(self, entry: Any) -> Any:
        training = self._training

        def place(leaf: Any) -> Any:
            is_numeric = isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biufV"
            if is_numeric or training.ops.is_tensor(leaf):
                return training.place_whole(
                    host_array(leaf, "shard_batch: an example") if is_numeric else leaf
                )
            return leaf

        is_plain = type(entry) in (list, tuple) and all(type(each) in (int, float, str) for each in entry)
        return entry if is_plain else map_fields(training.ops, place, entry)

    def _resize(self, tensor: Any, wanted: int) -> Any:
        if wanted <= self.rows:
            return tensor if wanted == self.rows else tensor[:wanted]
        pieces = [tensor, *[tensor[:1]] * (wanted - self.rows)]
        return np.concatenate(pieces) if isinstance(tensor, np.ndarray) else self._training.ops.concat(pieces)

    def _collect(self, field: Field) -> None:
        if field.path in self.arrays or field.path in self.lists or field.value is None:
            return
        if field.rebuild is None:
            self.rest[field.path] = self._admit(field)
        for child in field.children:
            self._collect(child)

    def _admit(self, field: Field) -> Any:
        ops, leaf, what = self._training.ops, field.value, f"shard_batch: {field.path}"
        is_whole = ops.is_tensor(leaf) and not ops.is_global(leaf) and ops.own_rows(leaf).shape == leaf.shape
        if field.is_flat or isinstance(leaf, TEXT) or is_whole:
            return leaf
        if isinstance(leaf, HOST_VALUES):
            return host_array(leaf, what)
        if ops.is_ragged(leaf):
            return leaf
        if ops.is_tensor(leaf):
            raise ArgumentError(f"{what} is sharded already. Pass NumPy arrays or ordinary tensors.")
        raise ArgumentError(
            f"{what} is a {type(leaf).__name__}, whose rows cannot be found. Pass NumPy arrays, ordinary "
            "tensors or lists with one entry per example, alone or in dicts, tuples and dataclasses."
        )


def _entries(listed: Any) -> list[Any]:
    return listed.tolist() if isinstance(listed, np.ndarray) else list(iter(listed))


def _rebuild(field: Field, placed: Mapping[str, Any]) -> Any:
    if field.path in placed or field.rebuild is None:
        return placed.get(field.path)
    return field.rebuild([_rebuild(child, placed) for child in field.children])


def check_remainder(remainder: str) -> None:
    """Refuse an unknown way to deal with rows that do not divide."""
    if remainder not in REMAINDERS:
        raise ArgumentError(f"Unknown remainder {remainder!r}. {offer(remainder, REMAINDERS)}")


def kept_rows(rows: int, shards: int, remainder: str) -> int:
    """Return the size of a batch after padding or dropping."""
    if rows % shards and remainder == "error":
        raise ArgumentError(
            f"shard_batch: {rows} rows do not divide between {shards} replicas. Pass remainder='pad' to get "
            "a full batch and a mask, or remainder='drop'."
        )
    return rows + -rows % shards if remainder == "pad" else rows - rows % shards


def own_rows(training: Training, rows: int, rank: int | None = None) -> list[int]:
    """Return which rows a process, by default this one, holds of a global batch that divides."""
    share = rows // training.batch_shards
    shards = training.shards_of(training.network.rank if rank is None else rank)
    return [shard * share + row for shard in shards for row in range(share)]


def resized_list(entries: Sequence[Any], wanted: int) -> list[Any]:
    """Do to a list what `Batch.resized` does to arrays."""
    return [*entries[:wanted], *list(entries[:1]) * (wanted - len(entries))]


def shard_batch(training: Training, tree: Any, remainder: str) -> Any:
    """See `Runtime.shard_batch`."""
    check_remainder(remainder)
    batch = Batch(training, tree)
    if not is_per_rank():
        sameness.require_same(training, "shard_batch", batch.arrays | batch.lists | batch.rest)
    return split_batch(training, batch, remainder)


def local(sharder: Sharder, tree: Any) -> Any:
    """See `Runtime.local`."""
    ops = sharder.ops

    def own(leaf: Any) -> Any:
        if not ops.is_tensor(leaf):
            return leaf.own if isinstance(leaf, PerExample) else leaf
        if not ops.is_global(leaf):
            return ops.own_rows(leaf)
        if len(shards := sharder.local_shards(leaf)) != 1:
            raise ArgumentError(
                f"local: {len(shards)} devices of this process hold the tensor. Use rt.local_shards."
            )
        return shards[0]

    return map_fields(ops, own, tree)


def split_batch(training: Training, batch: Batch, remainder: str) -> Any:
    """Place a global batch that has been checked."""
    kept = kept_rows(batch.rows, training.batch_shards, remainder)

    def place(tensor: Any) -> Any:
        if not training.ops.is_ragged(tensor):
            return training.shard_rows(tensor)
        rows = own_rows(training, kept) or [0]
        return tensor if training.batches_look_whole else tensor[rows[0] : rows[-1] + 1]

    arrays = {path: place(tensor) for path, tensor in batch.resized(kept).items()}
    lists = {path: resized_list(entries, kept) for path, entries in batch.lists.items()}
    return batch.assemble(arrays, lists, np.arange(kept) < batch.rows, remainder == "pad")


def join_batch(
    training: Training, batch: Batch, lists: Mapping[str, list[Any]], real: np.ndarray, remainder: str
) -> Any:
    """Place a batch that holds only this process's rows, given the global batch's lists and its real rows."""
    arrays = batch.resized(len(own_rows(training, len(real))))
    for path, tensor in arrays.items():
        if not training.ops.is_ragged(tensor):
            arrays[path] = training.join_rows(tensor)
        elif training.batches_look_whole and training.network.world_size > 1:
            raise ArgumentError(
                f"shard_batches: {path} is ragged, and shares of it make no global batch. Pad it to a fixed "
                "length, or pass global batches."
            )
    return batch.assemble(arrays, lists, real, remainder == "pad")
