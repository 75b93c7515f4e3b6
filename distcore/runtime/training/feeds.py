"""Sharding a whole input pipeline."""

import contextlib
import itertools
import operator
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from distcore.backend import Backend, Training
from distcore.backend.alignment import refusing_draws, watching_new_threads
from distcore.backend.checkpoints import Checkpoints
from distcore.backend.draws import Generators, ShareStream
from distcore.cluster.infeed import InfeedContext, infeed_scope
from distcore.control import threads
from distcore.errors import ArgumentError, CheckpointError
from distcore.runtime.training import sameness
from distcore.runtime.training.batches import (
    Batch,
    check_remainder,
    join_batch,
    kept_rows,
    own_rows,
    split_batch,
)
from distcore.runtime.training.epochs import Resumable, note_gradient
from distcore.runtime.training.positions import Position
from distcore.runtime.training.resuming import Mark, Start, resumed_indices, start_pass
from distcore.runtime.training.shares import Share
from distcore.tensors.examples import is_per_rank

_LOADER_THREADS = ("QueueFeederThread", "_pin_memory_loop")
"""In the names of threads that only carry batches from worker processes."""


def shard_batches(backend: Backend, training: Training, source: Any, remainder: str) -> Any:
    """See `Runtime.shard_batches`."""
    check_remainder(remainder)
    framework = backend.part("checkpoints") if "checkpoints" in backend.parts else Checkpoints
    training.watch_gradients(note_gradient)
    if isinstance(source, Iterable):
        feed = GlobalFeed(training, framework, source, remainder)
        sharded = training.shard_source(source, feed)
        return feed if sharded is feed else NativeFeed(training, source, sharded, feed)
    if callable(source):
        return OwnFeed(training, framework, source, remainder)
    raise ArgumentError(
        f"shard_batches: the source is a {type(source).__name__}. Pass an iterable of global batches, or a "
        "function from the infeed context to an iterable of this process's batches."
    )


def _from_all(training: Training, value: Any) -> list[Any]:
    """Return every rank's JSON value. On the thread that trains, this also aligns the generators."""
    if threads.is_owner_thread() and not is_per_rank():
        said = training.alignment.poll("shard_batches", value)
    else:
        if threads.other_thread() is not None:
            training.alignment.note_input_thread()
        pairs = (checker := training.network.checker()) and checker.poll("shard_batches", value)
        said = [each[0] for each in pairs] if pairs else None
    return said or [value] * training.network.world_size


def _batches(training: Training, source: Iterable[Any]) -> Iterator[Batch]:
    return (Batch(training, tree) for tree in source)


def _setting_of(source: Any, name: str) -> Any:
    """Return one of a source's attributes. Its methods are left out, since they give unsharded data."""
    if name.startswith("_") or name not in getattr(source, "__dict__", ()):
        raise AttributeError(
            f"A feed has no attribute {name!r}. Use the source that shard_batches was given."
        )
    return getattr(source, name)


class GlobalFeed(Resumable):
    """Every process reads every batch, and keeps its own rows."""

    def __init__(
        self, training: Training, framework: type[Checkpoints], source: Iterable[Any], remainder: str
    ) -> None:
        super().__init__(Position(framework, source), remainder)
        self._training = training
        self._source = source
        self._to_pass_over = 0
        self.taken: int | None = None
        """The examples up to the end of the batch that a pipeline is about to give, if it counts them."""

    def __getattr__(self, name: str) -> Any:
        return _setting_of(vars(self).get("_source"), name)

    def _one_pass(self) -> Iterator[Any]:
        position = self.position
        if not is_per_rank():
            self._training.align_generators()  # So that ranks shuffle alike, however they were seeded.
        training = self._training
        batches, taken, _ = start_pass(position, training.ops, lambda: _batches(training, self._source))
        for batch in batches:
            if not position.batches:
                position.marks, position.indices = [list(Mark.of(training.ops, batch))], None
            position.advance([taken := taken + batch.rows])
            yield from self._split(batch)

    def indices(
        self, read: Callable[[], Iterator[list[Any]]], size: int | None, load: Callable[[list[Any]], Any]
    ) -> Iterator[tuple[list[Any], int]]:
        """Do what `resumed_indices` does. `positions` then passes over no batches."""
        training, self._to_pass_over = self._training, 0

        def mark_of(indices: list[Any]) -> Mark:
            return Mark.of(training.ops, Batch(training, load(indices), len(indices)))

        return resumed_indices(self.position, read, size, mark_of)

    def split(self, tree: Any, examples: int) -> Iterator[Any]:
        """Yield the feed's item, if it has one, for a whole batch that was collated from so many examples."""
        self._note_first(batch := Batch(self._training, tree, examples))
        return self._split(batch)

    def _split(self, batch: Batch) -> Iterator[Any]:
        if not is_per_rank():
            sameness.require_same(self._training, "shard_batches", batch.arrays | batch.lists | batch.rest)
        if kept_rows(batch.rows, self._training.batch_shards, self.remainder):
            yield split_batch(self._training, batch, self.remainder)

    def pass_over(self, batches: int) -> None:
        """Have `positions` ask for no rows of so many batches, which are then never loaded."""
        self._to_pass_over = batches
        if not batches:
            self.position.caught_up()

    def positions(self, rows: int) -> list[int]:
        if self._to_pass_over:
            self.pass_over(self._to_pass_over - 1)
            return []
        kept = kept_rows(rows, self._training.batch_shards, self.remainder)
        return [row if row < rows else 0 for row in own_rows(self._training, kept)]

    def finish(self, own: Any, rows: int) -> Any:
        training = self._training
        kept = kept_rows(rows, training.batch_shards, self.remainder)
        batch = Batch(training, own, len(own_rows(training, kept)), collated=True)
        self._note_first(batch)
        share = Share(training, batch)
        share.check(notes := _from_all(training, share.note))
        return join_batch(
            training, batch, share.whole_lists(notes, kept), np.arange(kept) < rows, self.remainder
        )

    def _note_first(self, batch: Batch) -> None:
        """Keep the checksum of a pipeline's first example, by which another kind of source can resume."""
        if not self.position.batches:
            first = _from_all(self._training, Mark.of(self._training.ops, batch).first_example)[0]
            self.position.marks = [list(Mark(0, 0, first, []))]


class NativeFeed(Resumable):
    """One of the framework's own pipelines, which asks a `GlobalFeed` for the rows to load."""

    def __init__(self, training: Training, source: Any, pipeline: Any, feed: GlobalFeed) -> None:
        super().__init__(feed.position, feed.remainder)
        self._source = source
        self._training = training
        self._pipeline = pipeline
        self._feed = feed

    def __getattr__(self, name: str) -> Any:
        return _setting_of(vars(self).get("_source"), name)

    def __len__(self) -> int:
        return len(self._pipeline)

    def _iterate(self, limit: int | None) -> Iterator[Any]:
        # A sampler may draw when it runs out, so one that is used up must get that far in every run.
        is_short = limit is not None and limit != operator.length_hint(self._pipeline)
        return _OwnerThreadIterator(super()._iterate(limit if is_short else None))

    def _one_pass(self) -> Iterator[Any]:
        self._training.align_generators()
        self._feed.pass_over(self.position.begin())
        for item in self._pipeline:
            self.position.advance(None if self._feed.taken is None else [self._feed.taken])
            yield item
        self._feed.pass_over(0)


class _OwnerThreadIterator(Iterator[Any]):
    """Ranks agree on each batch, which an input thread would do between other calls on each.

    The refusal is outside the generator, since an error inside would end the pass on this rank alone.
    """

    def __init__(self, batches: Iterator[Any]) -> None:
        self._batches = batches

    def __next__(self) -> Any:
        threads.require_owner_thread(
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
        self._generators = training.generators() if training.network.world_size > 1 else {}
        before = set(threading.enumerate())
        with infeed_scope(*training.infeed()) as self._context, watching_new_threads(self._generators):
            self._source = make(self._context)
        self._threads = set(threading.enumerate()) - before
        """Those that the source has started."""
        super().__init__(Position(framework, self._source, *self._context), remainder)
        shards = [tuple(training.shards_of(rank)) for rank in range(training.network.world_size)]
        self._readers = [shards.index(each) for each in sorted(set(shards))]
        """The first rank of each share."""

    def _one_pass(self) -> Iterator[Any]:
        training, position = self._training, self.position
        parts = len(training.shards_of(training.network.rank))
        order = training.watch_order(self._source, self._context.num_infeed_hosts)
        batches, taken, latest = self._start()
        while True:
            batch = next(batches, None)
            rows = batch.rows if batch else 0
            latest, taken = batch if rows else latest, taken + rows
            share = Share(training, latest)
            mark = list(Mark.of(training.ops, batch)) if batch and not position.batches else None
            mine = [rows, batch is not None, latest is not None, share.note, taken, mark, order()]
            said = _from_all(training, mine)
            training.require_one_order([each[6] for each in said])
            (counts, going, seen), notes = np.array([each[:3] for each in said]).T, [each[3] for each in said]
            if not (going.all() if self.remainder == "drop" else going.any()):
                return
            if not position.batches:
                position.marks = [said[rank][5] for rank in self._readers]
            position.advance([said[rank][4] for rank in self._readers])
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
            share.check(notes)
            real = np.zeros(kept // parts * training.batch_shards, bool)
            for rank, count in enumerate(counts):
                real[own_rows(training, len(real), rank)[:count]] = True
            yield join_batch(training, latest, share.whole_lists(notes, len(real)), real, self.remainder)

    def _start(self) -> Start:
        """Begin a pass. If one share cannot resume, all ranks raise."""
        is_resuming, problem = self.position.is_resuming, None
        try:
            start = start_pass(self.position, self._training.ops, self._read)
        except CheckpointError as error:
            problem = str(error)
        for each in _from_all(self._training, problem) if is_resuming else [problem]:
            if each is not None:
                raise CheckpointError(each)
        return start

    def _read(self) -> Iterator[Batch]:
        """Start the source again. Among several processes, it gets draws of its own or must not draw."""
        training = self._training
        if training.network.world_size == 1 or is_per_rank():
            return self._read_within(contextlib.nullcontext)
        generators = self._generators
        if threads.is_owner_thread():
            stream = ShareStream(generators, self.position.seeds(training), self._context[0])
            batches = self._read_within(stream.drawing)
        else:  # Swapping the generators would take them from the loop.
            batches = self._read_within(lambda: refusing_draws([threading.current_thread()], generators))
        return _refusing_draws_ahead(batches, generators, self._threads)

    def _read_within(self, scope: Callable[[], contextlib.AbstractContextManager[None]]) -> Iterator[Batch]:
        trees = itertools.chain.from_iterable([self._source])  # So that `iter` runs in the scope too.
        while True:
            with infeed_scope(*self._context), watching_new_threads(self._generators), scope():
                found = list(itertools.islice(trees, 1))
            if not found:
                return
            yield Batch(self._training, found[0])


def _refusing_draws_ahead(
    batches: Iterator[Batch], generators: Generators, started: set[threading.Thread]
) -> Iterator[Batch]:
    """Yield a share's batches. Threads that its source starts must not draw between them."""
    before = set(threading.enumerate())
    for batch in batches:
        alive = set(threading.enumerate())
        started &= alive
        started |= alive - before
        readers = [each for each in started if not any(name in each.name for name in _LOADER_THREADS)]
        with refusing_draws(readers, generators):
            yield batch
        before = set(threading.enumerate())
