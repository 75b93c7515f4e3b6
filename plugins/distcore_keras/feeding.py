"""Turning whatever Keras's `fit` and `evaluate` read on each rank into one global batch for each step.

Batches that differ between ranks may be shares of a dataset, or the same examples after each rank has
shuffled or augmented them. Their values cannot tell which, so only the structure of the input counts.
"""

import contextlib
import enum
import functools
import inspect
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np

from distcore import ArgumentError
from distcore.backend import ShardedBatches
from distcore.sharding import ShardingSpec
from distcore_keras import _private, patches
from distcore_keras.adapter import Adapter, Evidence

_BESIDE_X = ("y", "sample_weight", "class_weight")
_UNPATCHED = contextlib.nullcontext()
_FINISHED = -1
"""Stands for the sizes on a rank that has no batch left."""
_DIFFERS = (
    "The batch differs between ranks, and {}. If all ranks read the same examples, seed their shuffling, "
    "splitting and random changes alike. If each has its own share, say so with "
    "rt.shard_batches(lambda _: share)."
)


class Origin(enum.Enum):
    """What is proved about the ranks' inputs."""

    SAME = "They hold the same examples, so rank 0's batches are those of one device."
    FIRST = "Like SAME, and their batches have differed, so comparing them again would be in vain."
    SHARES = "Each holds its own share, so their batches are the parts of a global one."
    UNKNOWN = "Nothing, so their batches have to be equal."


class DatasetInput(_private.DataAdapter):
    """An input for `fit` that hands a dataset to Keras's loop as it is."""

    num_batches = None

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset

    def get_tf_dataset(self) -> Any:
        return self._dataset


class _Generated(ShardedBatches):
    """The batches of a generator that shards them itself."""

    remainder = "error"

    def __init__(self, batches: Iterator[Any]) -> None:
        self._batches = batches

    def __iter__(self) -> Iterator[Any]:
        return self._batches


class Feeding:
    """The input of one runtime's Keras models."""

    def __init__(self, adapter: Adapter) -> None:
        self._adapter = adapter
        self._training = adapter.training
        self.origin = Origin.UNKNOWN
        """Of the input of the innermost running `fit` or `evaluate`."""
        self._order: Callable[[], int] = lambda: 0

    @contextlib.contextmanager
    def reading(self, given: dict[str, Any]) -> Iterator[None]:
        """Return the scope of a call of `fit` or `evaluate`, and change its arguments to what Keras reads."""
        for name in ("x", "validation_data"):
            if inspect.isgenerator(given.get(name)):
                given[name] = self._peeked(given[name])
        is_feed = isinstance(given.get("x"), ShardedBatches)
        if is_feed and any(given.get(name) is not None for name in _BESIDE_X):
            raise ArgumentError(
                f"Each sharded batch is (x, y) or (x, y, sample_weight). Leave out {', '.join(_BESIDE_X)}."
            )
        for names in (("x", "y", "sample_weight"), ("validation_data",)):  # Keras cuts batches of its own.
            data = {name: given[name] for name in names if name in given}
            given.update(self.gathered(self._real_part(data) or data))
        for name in ("x", "validation_data"):
            if isinstance(given.get(name), ShardedBatches):
                steps = given.get("steps_per_epoch") if name == "x" else None
                given[name] = self._adapter.as_input(functools.partial(self._batches, given[name], steps))
        before, self.origin = (self.origin, self._order), self._origin_of(given)
        self._order = self._training.watch_order(given.get("x"), self._adapter.peers.size)
        try:
            with (
                patches.BEGIN_EPOCH.wrapping(_private.without_known_length) if is_feed else _UNPATCHED,
                patches.END_PROGRESS.wrapping(_unless_empty) if is_feed else _UNPATCHED,
            ):
                yield
        finally:
            self.origin, self._order = before

    def gathered(self, data: Any) -> Any:
        """Return a nest with whole arrays in place of the tensors of a sharded batch."""

        def whole(leaf: Any) -> Any:
            if not self._adapter.is_sharded(leaf):
                return leaf
            is_global = self._training.ops.is_global(leaf)
            return self._training.placement.gather(leaf) if is_global else np.asarray(leaf)

        return map_tensors(whole, data) if any(map(self._adapter.is_sharded, tensors_in(data))) else data

    def global_batch(self, given: Any, rows: ShardingSpec | None, origin: Origin) -> Any:
        """Return what a rank has read for one step as a sharded batch. `rows` is as `Training.rows`."""
        batch, checksum = self._adapter.as_batch(given)
        leaves = tensors_in(batch)
        if any(map(self._adapter.is_sharded, leaves)):
            if (real := self._real_part(batch)) is not None:
                return self._sharded(real, rows)
            is_for_this_plan = any(map(self._training.ops.is_global, leaves)) == (rows is not None)
            return batch if is_for_this_plan else self._sharded(self.gathered(batch), rows)
        if origin is Origin.FIRST:
            return self._sharded(self._adapter.from_first(batch, lambda own: self._from_all(own)[0]), rows)
        count = next((leaf.shape[0] for leaf in leaves if len(leaf.shape)), 0)
        said = self._from_all([count, self._order() if origin is Origin.SHARES else checksum >> 1])
        counts, checksums = map(list, zip(*said, strict=True))
        if origin is Origin.SHARES and rows is None:
            self._training.require_one_order(checksums)
            return self._adapter.shard(batch, counts)
        if origin is Origin.SHARES or (len(set(checksums)) > 1 and origin is Origin.UNKNOWN):
            unproved = "nothing proves that they hold different examples, so each might count several times"
            raise ArgumentError(_DIFFERS.format(unproved if rows is None else "this plan needs global ones"))
        if len(set(checksums)) > 1:
            self.origin = Origin.FIRST
            return self.global_batch(batch, rows, self.origin)
        return self._sharded(batch, rows)

    def end_pass(self) -> None:
        """Check that all ranks have come to the end of their input."""
        self._from_all([_FINISHED])

    def _origin_of(self, given: dict[str, Any]) -> Origin:
        if self._adapter.peers.size == 1:
            return Origin.UNKNOWN
        leaves = tensors_in([given.get(name) for name in ("x", "y", "sample_weight")])
        if all(hasattr(leaf, "__array__") and hasattr(leaf, "shape") for leaf in leaves):
            settings = [given.get(name) for name in ("batch_size", "validation_split")]
            mine = Evidence(whole=self._training.digest([*map(np.asarray, leaves), *settings]))
        else:
            mine = self._adapter.evidence(given.get("x"))
        found = zip(*self._adapter.gather([-1 if each is None else each >> 1 for each in mine]), strict=True)
        is_same, are_shares = (min(checksums) == max(checksums) >= 0 for checksums in found)
        return Origin.SHARES if are_shares else Origin.SAME if is_same else Origin.UNKNOWN

    def _from_all(self, numbers: list[int]) -> list[list[int]]:
        said = self._adapter.gather(numbers)
        finished = [each == [_FINISHED] for each in said]
        if any(finished) and not all(finished):
            raise ArgumentError(
                f"Rank {finished.index(True)} has run out of batches while rank "
                f"{finished.index(False)} has more. Give every rank the same number of batches, as "
                "rt.shard_batch does, or set steps_per_epoch."
            )
        return said

    def _peeked(self, generator: Iterator[Any]) -> Any:
        """Keep sharded batches away from Keras's own pipeline, which would see only this rank's rows."""
        first = list(itertools.islice(generator, 1))
        batches = (batch for batch in itertools.chain(first, generator))
        return _Generated(batches) if any(map(self._adapter.is_sharded, tensors_in(first))) else batches

    def _batches(self, feed: ShardedBatches, steps_per_epoch: int | None) -> Iterator[Any]:
        """Yield a pass. If it ends with an epoch, go on, as Keras does with data whose length it knows."""
        while True:
            count = 0
            for batch in self._without_padding(feed):
                count += 1
                yield batch
            if not (steps_per_epoch and count and count % steps_per_epoch == 0):
                return

    def _without_padding(self, feed: ShardedBatches) -> Iterator[Any]:
        for item in feed:
            real = self._real_part(item) if feed.remainder == "pad" else None
            if real is not None:
                yield self._sharded(real[0], self._training.rows)
            else:
                yield item[0] if feed.remainder == "pad" else item

    def _real_part(self, data: Any) -> Any:
        """Gather a padded batch without its padding, which Keras would count whatever its weight.

        Return None for anything else.
        """
        masks = map(self._adapter.real_rows, tensors_in(data))
        if (real := next((mask for mask in masks if mask is not None), None)) is None:
            return None

        def take(leaf: Any) -> Any:
            has_rows = tuple(getattr(leaf, "shape", ()))[:1] == real.shape
            return self._training.ops.take(leaf, np.flatnonzero(real), 0) if has_rows else leaf

        return map_tensors(take, self.gathered(data))

    def _sharded(self, batch: Any, rows: ShardingSpec | None) -> Any:
        """Shard a global batch. Under a plan that splits, one whose rows do not divide is replicated."""
        if rows is None:
            return self._adapter.shard(batch) if self._adapter.peers.size > 1 else batch

        def place(value: Any) -> Any:
            divides = len(value.shape) and value.shape[0] % rows.parts(0) == 0
            spec = rows if divides else ShardingSpec.replicated(rows.mesh)
            return self._training.placement.shard(np.asarray(value), spec)

        return map_tensors(place, batch)


def _unless_empty(end_epoch: Callable[..., None], bar: Any, *args: Any, **kwargs: Any) -> None:
    if bar.seen:
        end_epoch(bar, *args, **kwargs)


def map_tensors(function: Callable[[Any], Any], batch: Any) -> Any:
    """Apply a function to the leaves of a batch that are not None."""
    return keras.tree.map_structure(lambda leaf: None if leaf is None else function(leaf), batch)


def tensors_in(batch: Any) -> list[Any]:
    """Return the leaves of a batch that are not None."""
    return [leaf for leaf in keras.tree.flatten(batch) if leaf is not None]
