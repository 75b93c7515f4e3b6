"""Sharding a whole input pipeline."""

import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from distcore.allreduce.transports import Auto
from distcore.backend import Training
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

_END = object()


def shard_batches(training: Training, source: Any, remainder: str) -> Any:
    """See `Runtime.shard_batches`."""
    check_remainder(remainder)
    if isinstance(source, Iterable):
        return training.shard_source(source, GlobalFeed(training, source, remainder))
    if callable(source):
        return OwnFeed(training, source, remainder)
    raise ArgumentError(
        f"shard_batches: the source is a {type(source).__name__}. Pass an iterable of global batches, or a "
        "function from the infeed context to an iterable of this process's batches."
    )


def _from_all(training: Training, *numbers: int) -> np.ndarray:
    """Return a few integers from each rank, one row per rank."""
    mine = Operands(training.ops, "shard_batches", np.array([numbers], np.int64))
    return np.asarray(collectives.all_gather(training.network.world(), mine, Auto(), 0))


class GlobalFeed:
    """Every process reads every batch, and keeps its own rows."""

    def __init__(self, training: Training, source: Iterable[Any], remainder: str) -> None:
        self._training = training
        self._source = source
        self.remainder = remainder

    def __iter__(self) -> Iterator[Any]:
        for number, tree in enumerate(self._source):
            batch = Batch(self._training.ops, tree)
            if number == 0:
                self._check_same(batch)
            if kept_rows(batch.rows, self._training.batch_shards, self.remainder):
                yield split_batch(self._training, batch, self.remainder)

    def positions(self, rows: int) -> list[int]:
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

    def _check_same(self, batch: Batch) -> None:
        """An unseeded shuffle would give each rank another batch, and nothing else would notice."""
        if self._training.network.world_size == 1:
            return
        ops, checksum = self._training.ops, 0
        for tensor in batch.tensors:
            checksum = zlib.crc32(
                (ops.to_numpy(tensor) if ops.is_tensor(tensor) else tensor).tobytes(), checksum
            )
        checksums = _from_all(self._training, checksum)[:, 0]
        if other := np.argmax(checksums != checksums[0]):
            raise ArgumentError(
                f"shard_batches: the first batch differs between rank 0 and rank {other}. Seed the source "
                "alike on all ranks, or pass a function that reads each process's own share."
            )


class OwnFeed:
    """Each process reads its own share. Shares may differ in the size and the number of their batches."""

    def __init__(
        self, training: Training, make: Callable[[InfeedContext], Iterable[Any]], remainder: str
    ) -> None:
        self._training = training
        self.remainder = remainder
        with infeed_scope(*training.infeed()) as self._context:
            self._source = make(self._context)

    def __iter__(self) -> Iterator[Any]:
        training, latest = self._training, None
        parts = len(training.shards_of(training.network.rank))
        with infeed_scope(*self._context):
            iterator = iter(self._source)
        while True:
            with infeed_scope(*self._context):
                tree = next(iterator, _END)
            batch = None if tree is _END else Batch(training.ops, tree)
            rows = batch.rows if batch else 0
            latest = batch if rows else latest
            counts, going, seen = _from_all(training, rows, batch is not None, latest is not None).T
            if not (going.all() if self.remainder == "drop" else going.any()):
                return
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
