"""Sharding a whole input pipeline."""

import itertools
import warnings
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from distcore import callers
from distcore.allreduce.transports import Auto
from distcore.backend import Backend, Training
from distcore.backend.checkpoints import Checkpoints
from distcore.cluster.infeed import InfeedContext, infeed_scope
from distcore.errors import ArgumentError
from distcore.runtime import collectives
from distcore.runtime.operands import Operands
from distcore.runtime.training.batches import (
    Batch,
    check_remainder,
    join_batch,
    kept_rows,
    mask,
    split_batch,
)
from distcore.runtime.training.positions import Position, Resumable

_END = object()


def shard_batches(backend: Backend, training: Training, source: Any, remainder: str) -> Any:
    """See `Runtime.shard_batches`."""
    check_remainder(remainder)
    framework = backend.part("checkpoints") if "checkpoints" in backend.parts else Checkpoints
    if isinstance(source, Iterable):
        feed = GlobalFeed(training, framework, source, remainder)
        sharded = training.shard_source(source, feed)
        return feed if sharded is feed else NativeFeed(sharded, feed)
    if callable(source):
        return OwnFeed(training, framework, source, remainder)
    raise ArgumentError(
        f"shard_batches: the source is a {type(source).__name__}. Pass an iterable of global batches, or a "
        "function from the infeed context to an iterable of this process's batches."
    )


def _from_all(training: Training, *numbers: int) -> np.ndarray:
    """Return a few integers from each rank, one row per rank."""
    mine = Operands(training.ops, "shard_batches", np.array([numbers], np.int64))
    return np.asarray(collectives.all_gather(training.network.world(), mine, Auto(), 0))


class GlobalFeed(Resumable):
    """Every process reads every batch, and keeps its own rows."""

    def __init__(
        self, training: Training, framework: type[Checkpoints], source: Iterable[Any], remainder: str
    ) -> None:
        self._training = training
        self._source = source
        self.remainder = remainder
        self.position = Position(framework, source)
        self._to_pass_over = 0

    def __iter__(self) -> Iterator[Any]:
        position = self.position
        for number, tree in enumerate(self._start()):
            batch = Batch(self._training.ops, tree)
            if number == 0:
                checksum = self._checksum(batch)
                self._check_same(checksum)
                position.checksum = position.checksum if position.batches else checksum
            position.advance()
            if kept_rows(batch.rows, self._training.batch_shards, self.remainder):
                yield split_batch(self._training, batch, self.remainder)
        position.end()

    def pass_over(self, batches: int) -> None:
        """Have `positions` ask for no rows of so many batches, which are then never loaded."""
        self._to_pass_over = batches
        if not batches:
            self.position.caught_up()

    def positions(self, rows: int) -> list[int]:
        if self._to_pass_over:
            self.pass_over(self._to_pass_over - 1)
            return []
        return [row if row < rows else 0 for row in self._own_rows(rows)]

    def finish(self, own: Any, rows: int) -> Any:
        batch = Batch(self._training.ops, own)
        placed = join_batch(self._training, batch, batch.rows)
        if self.remainder != "pad":
            return placed
        return placed, self._training.join_rows((np.array(self._own_rows(rows)) < rows).astype(np.float32))

    def _own_rows(self, rows: int) -> list[int]:
        training = self._training
        share = kept_rows(rows, training.batch_shards, self.remainder) // training.batch_shards
        return [
            shard * share + row for shard in training.shards_of(training.network.rank) for row in range(share)
        ]

    def _start(self) -> Iterator[Any]:
        """Return an iterator over the source that stands where a checkpoint left off, if one was loaded."""
        position, skipped = self.position, self.position.begin()
        is_repeatable = position.checksum is not None and not isinstance(self._source, Iterator)
        found = self._find_pass() if position.is_resuming and is_repeatable else None
        iterator = found if found is not None and skipped else iter(self._source)
        for _ in itertools.islice(iterator, skipped):
            pass
        position.caught_up()
        return iterator

    def _find_pass(self) -> Iterator[Any]:
        """A seeded source such as a ``tf.data.Dataset`` reshuffles for each pass, so begin earlier ones."""
        for _ in range(max(self.position.passes, 1)):
            iterator = iter(self._source)
            first = list(itertools.islice(iterator, 1))
            if first and self._checksum(Batch(self._training.ops, first[0])) == self.position.checksum:
                break
        else:
            warnings.warn(
                "shard_batches: the source does not give the batches that it gave before the checkpoint, so "
                "some examples may come twice and others not at all. Seed it alike in every run.",
                stacklevel=4,
            )
        return itertools.chain(first, iterator)

    def _checksum(self, batch: Batch) -> int:
        ops, checksum = self._training.ops, 0
        for tensor in batch.tensors:
            checksum = zlib.crc32(
                (ops.to_numpy(tensor) if ops.is_tensor(tensor) else tensor).tobytes(), checksum
            )
        return checksum

    def _check_same(self, checksum: int) -> None:
        """An unseeded shuffle would give each rank another batch, and nothing else would notice."""
        # An input thread's call would fall between other calls on each rank.
        if self._training.network.world_size == 1 or not callers.is_home():
            return
        checksums = _from_all(self._training, checksum)[:, 0]
        if other := np.argmax(checksums != checksums[0]):
            raise ArgumentError(
                f"shard_batches: the first batch differs between rank 0 and rank {other}. Seed the source "
                "alike on all ranks, or pass a function that reads each process's own share."
            )


class NativeFeed(Resumable):
    """One of the framework's own pipelines, which asks a `GlobalFeed` for the rows to load."""

    def __init__(self, pipeline: Any, feed: GlobalFeed) -> None:
        self._pipeline = pipeline
        self._feed = feed
        self.position = feed.position

    def __len__(self) -> int:
        return len(self._pipeline)

    def __iter__(self) -> Iterator[Any]:
        return _HomeIterator(self._one_pass())

    def _one_pass(self) -> Iterator[Any]:
        self._feed.pass_over(self.position.begin())
        for item in self._pipeline:
            self.position.advance()
            yield item
        self._feed.pass_over(0)
        self.position.end()


class _HomeIterator(Iterator[Any]):
    """Ranks agree on each batch, which an input thread would do between other calls on each.

    The refusal is outside the generator, since an error inside would end the pass on this rank alone.
    """

    def __init__(self, batches: Iterator[Any]) -> None:
        self._batches = batches

    def __next__(self) -> Any:
        callers.require_home(
            "shard_batches of the framework's own loader",
            "Or seed it alike on all ranks, and pass iter(loader).",
        )
        return next(self._batches)


class OwnFeed(Resumable):
    """Each process reads its own share. Shares may differ in the size and the number of their batches."""

    def __init__(
        self,
        training: Training,
        framework: type[Checkpoints],
        make: Callable[[InfeedContext], Iterable[Any]],
        remainder: str,
    ) -> None:
        self._training = training
        self.remainder = remainder
        with infeed_scope(*training.infeed()) as self._context:
            self._source = make(self._context)
        self.position = Position(framework, self._source, self._context[1])

    def __iter__(self) -> Iterator[Any]:
        training, latest = self._training, None
        parts = len(training.shards_of(training.network.rank))
        skipped = self.position.begin()
        with infeed_scope(*self._context):
            iterator = iter(self._source)
            for tree in itertools.islice(iterator, skipped):
                latest = passed if (passed := Batch(training.ops, tree)).rows else latest
        self.position.caught_up()
        while True:
            with infeed_scope(*self._context):
                tree = next(iterator, _END)
            batch = None if tree is _END else Batch(training.ops, tree)
            rows = batch.rows if batch else 0
            latest = batch if rows else latest
            counts, going, seen = _from_all(training, rows, batch is not None, latest is not None).T
            if not (going.all() if self.remainder == "drop" else going.any()):
                return self.position.end()
            self.position.advance()
            if self.remainder == "error" and counts.min() != counts.max():
                raise ArgumentError(
                    f"shard_batches: rank {counts.argmin()} has {counts.min()} rows for this step and rank "
                    f"{counts.argmax()} has {counts.max()}. Pass remainder='pad' or remainder='drop'."
                )
            kept = kept_rows(
                int(counts.max() if self.remainder == "pad" else counts.min()), parts, self.remainder
            )
            if kept == 0:
                continue
            if latest is None or not seen.all():
                raise ArgumentError(
                    f"shard_batches: rank {seen.argmin()} has had no row that it could pad with. Give every "
                    "share at least one, or pass global batches."
                )
            placed = join_batch(training, latest, kept)
            yield (placed, training.join_rows(mask(rows, kept))) if self.remainder == "pad" else placed
