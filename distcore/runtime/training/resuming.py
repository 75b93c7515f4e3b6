"""Bringing a source to the example at which a checkpoint left it, if its order is still the same."""

import itertools
import json
import zlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from distcore.errors import CheckpointError
from distcore.runtime.training.batches import Batch
from distcore.runtime.training.positions import Position
from distcore.tensors import TensorOps

_TELLING_ROWS = 8
"""A field tells one order from another if so many of its rows differ from the first."""
_REMEDY = (
    "To start the pass again instead, load with rename={'input': None} and allow_missing='input', under the "
    "feed's name in the state."
)


class Mark(NamedTuple):
    """Checksums of the first batch of a pass."""

    rows: int | None
    """None, like `first_example`, in a checkpoint of the first release."""
    whole: int
    first_example: int | None
    fields: list[int]
    """Of those that tell the order. Labels do, even if images are changed at random."""

    @classmethod
    def of(cls, ops: TensorOps, batch: Batch) -> "Mark":
        """Return the checksums of a batch."""

        def numeric(tensors: Any) -> list[np.ndarray]:
            arrays = (ops.to_numpy(x) if ops.is_tensor(x) else x for x in tensors if not ops.is_ragged(x))
            return [array for array in arrays if not array.dtype.hasobject]

        arrays = numeric(batch.arrays.values())
        texts = [[x for x in entries if isinstance(x, str | bytes)] for entries in batch.lists.values()]
        fields = [[row.tobytes() for row in array] for array in arrays]
        fields += [[ascii(text).encode() for text in each] for each in texts if each]
        telling = [rows for rows in fields if sum(row != rows[0] for row in rows) >= _TELLING_ROWS]
        whole = zlib.crc32(b"".join(array.tobytes() for array in numeric(batch.dense())))
        first = zlib.crc32(b"".join(rows[0] for rows in fields if rows))
        return cls(batch.rows, whole, first, [zlib.crc32(b"".join(rows)) for rows in telling])

    def begins_like(self, saved: "Mark", is_exact: bool) -> bool:
        """Whether two passes seem to have one order, and perhaps the same draws, whatever the batch size."""
        if saved.rows is None:
            return self.whole == saved.whole
        if self.rows != saved.rows:
            return self.first_example == saved.first_example
        return self[:3] == saved[:3] or not (is_exact or set(self.fields).isdisjoint(saved.fields))


class Start(NamedTuple):
    """A pass from where it is to go on."""

    batches: Iterator[Batch]
    examples: int
    """How many have been taken from it."""
    skipped: Batch | None
    """The last batch with rows that was passed over."""


def start_pass(position: Position, ops: TensorOps, read: Callable[[], Iterator[Batch]]) -> Start:
    """Begin a pass over a source, of which `read` gives a new iterator."""
    is_exact = position.prepare_source()
    count = position.begin()
    try:
        if not position.is_resuming or position.is_stateful:
            return Start(read(), position.own_examples or 0, None)
        if is_exact and not position.own_mark and not _repeats_itself(position, ops, read):
            raise _other_draws()
        batches, is_same = _find_pass(position, ops, read, is_exact)
        if is_exact and is_same is False:
            raise _other_draws()
        if not position.batches:
            return Start(read() if is_same is not None else batches, 0, None)
        if is_same is False:
            raise _other_order()
        return _skipped(position, batches, count)
    finally:
        position.caught_up()


def resumed_indices(
    position: Position,
    read: Callable[[], Iterator[list[Any]]],
    size: int | None,
    mark_of: Callable[[list[Any]], Mark],
) -> Iterator[tuple[list[Any], int]]:
    """Yield the indices of a pass's remaining batches, each with the examples taken up to its end.

    Args:
        size: That of the batches, if the sampler's indices can be cut anew.
        mark_of: Loads a batch, for a position that was saved without its indices.
    """
    batches, taken = read(), 0
    if position.was_loaded and position.indices is not None:
        length, checksum = position.indices
        for attempt in range(max(position.passes, 1)):
            head, batches = _peeked(read() if attempt else batches, length)
            if is_same := _of_indices(head[:length]) == checksum:
                break
        if not position.batches:
            batches = read()
        elif not is_same:
            raise _other_order()
    elif position.was_loaded and position.batches and position.own_mark is not None:
        head, batches = _peeked(batches, 1)
        if not head or Mark(*position.own_mark).first_example not in (None, mark_of(head).first_example):
            raise _other_order()
    if position.was_loaded and position.batches:
        if (wanted := position.own_examples) is None:
            taken = sum(map(len, itertools.islice(batches, position.batches)))
        while wanted is not None and taken < wanted:
            if (indices := next(batches, None)) is None:
                raise _too_short(wanted, taken)
            if rest := indices[wanted - taken :]:
                batches = itertools.chain([rest], batches)
                batches = _cut(itertools.chain.from_iterable(batches), size) if size else batches
            taken += len(indices) - len(rest)
    position.caught_up()
    for indices in batches:
        if not taken:
            position.indices = [len(indices), _of_indices(indices)]
        taken += len(indices)
        yield indices, taken


def _other_order() -> CheckpointError:
    """Return the error for a source that does not repeat itself."""
    return CheckpointError(
        "shard_batches: the source does not begin as it did before the checkpoint, so resuming within its "
        f"pass would repeat some examples and leave out others. Seed it alike in every run. {_REMEDY}"
    )


def _other_draws() -> CheckpointError:
    return CheckpointError(
        "shard_batches: the loader's persistent workers had served earlier passes, and new ones do not give "
        "the same batches, as when they draw random numbers. Right after the load, call feed.continue_pass() "
        "to go on with other draws. With persistent_workers=False, later checkpoints repeat them."
    )


def _too_short(wanted: int, found: int) -> CheckpointError:
    return CheckpointError(
        f"shard_batches: the input is to resume after {wanted} examples, but its source ends after {found}. "
        f"{_REMEDY}"
    )


def _find_pass(
    position: Position, ops: TensorOps, read: Callable[[], Iterator[Batch]], is_exact: bool
) -> tuple[Iterator[Batch], bool | None]:
    """Return the latest pass, and whether it begins as it did, if that is known.

    A seeded source such as a ``tf.data.Dataset`` reshuffles for each pass, so this begins the earlier ones.
    """
    saved = position.own_mark and Mark(*position.own_mark)
    if position.has_been_read or not saved:
        return read(), None
    for attempt in range(max(position.passes, 1) if position.is_repeatable else 1):
        if attempt:
            position.rewind()
        first = next(batches := read(), None)
        if first is not None and Mark.of(ops, first).begins_like(saved, is_exact):
            return itertools.chain([first], batches), True
    return batches, False


def _repeats_itself(position: Position, ops: TensorOps, read: Callable[[], Iterator[Batch]]) -> bool:
    """Whether two passes begin alike if this process's generators do."""
    marks = []
    for _ in range(2):
        with position.keeping_generators(own=True):
            marks.append((first := next(read(), None)) and Mark.of(ops, first))
    return marks[0] == marks[1]


def _skipped(position: Position, batches: Iterator[Batch], count: int) -> Start:
    """Pass over the examples that were taken or, if their number was not saved, the batches."""
    wanted, taken, latest = position.own_examples, position.examples_read, None
    for number in itertools.count():
        is_behind = number < count if wanted is None else taken < wanted
        if not (is_behind or (number < count and position.is_shared)):
            break
        if (batch := next(batches, None)) is None:
            if is_behind and wanted is not None:
                raise _too_short(wanted, taken)
            break
        rows = batch.rows if wanted is None else min(batch.rows, wanted - taken)
        taken, latest = taken + rows, batch if batch.rows else latest
        if rows < batch.rows:
            return Start(itertools.chain([batch.without_first(rows)], batches), taken, latest)
    return Start(batches, taken, latest)


def _peeked(batches: Iterator[list[Any]], length: int) -> tuple[list[Any], Iterator[list[Any]]]:
    """Return at least so many of the first indices, and all the batches."""
    first: list[list[Any]] = []
    while sum(map(len, first)) < length and (indices := next(batches, None)) is not None:
        first.append(indices)
    return [index for indices in first for index in indices], itertools.chain(first, batches)


def _cut(indices: Iterator[Any], size: int) -> Iterator[list[Any]]:
    while batch := list(itertools.islice(indices, size)):
        yield batch


def _of_indices(indices: list[Any]) -> int:
    return zlib.crc32(json.dumps(indices).encode())
