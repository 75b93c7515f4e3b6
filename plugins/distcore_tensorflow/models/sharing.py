"""Turning whatever Keras's `fit` reads on each rank into one batch that looks whole."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import attrs
import keras
import numpy as np
import tensorflow as tf

from distcore import ArgumentError, UnsupportedError
from distcore.backend import Placement
from distcore_tensorflow import _private
from distcore_tensorflow.models.repeats import held_by
from distcore_tensorflow.models.replicas import checksum, gather
from distcore_tensorflow.rows.batches import as_rows, as_whole
from distcore_tensorflow.rows.moves import Moves
from distcore_tensorflow.rows.tags import Mark, Mode, plain, rows_of, state, tag_of

_FINISHED = -1
"""Stands for the number of rows on a rank that has no batch left."""
_SEVERAL_TIMES = (
    "so each might count several times. If all ranks read the same examples, seed their shuffling and random "
    "changes alike. For a share on each rank, use dataset.shard, or pass rt.shard_batches a function that "
    "returns the share."
)
_REARRANGING = ("TensorSlice", "Batch", "Shuffle", "Repeat", "Prefetch", "Cache", "Zip", "Options", "Take")
_UNEVEN = (tf.RaggedTensor, tf.SparseTensor)


@attrs.define
class _Pass:
    """What is known about the input of one epoch or evaluation."""

    from_arrays: bool
    """Whether it is arrays that all ranks have."""
    has_shares: bool = False
    """Whether it holds other examples, files or slices on some rank."""
    has_differed: bool = False
    contents: int = 0
    """The sum of a checksum of each row so far, which their order does not change."""


class Sharing:
    """Batches that all ranks have alike are cut, and batches that differ are the ranks' parts of one."""

    def __init__(self, moves: Moves, placement: Placement) -> None:
        self._moves = moves
        self._peers = moves.peers
        self._placement = placement
        self._pass = _Pass(False)

    @property
    def from_arrays(self) -> bool:
        """Whether the running pass is over arrays that all ranks have."""
        return self._pass.from_arrays

    @contextlib.contextmanager
    def reading(self, from_arrays: bool, data: Any) -> Iterator[None]:
        """Return the scope of a call of `fit` or `evaluate`."""
        has_shares = False
        if self._peers.size > 1:
            mine = [0, 0] if from_arrays else [held_by(data), _is_rearranged(data)]
            holdings, are_rearranged = zip(*gather(self._peers, mine), strict=True)
            has_shares = len(set(holdings)) > 1
            from_arrays |= all(are_rearranged) and not has_shares
        before, self._pass = self._pass, _Pass(from_arrays, has_shares)
        try:
            yield
        finally:
            self._pass = before

    def agreed(self, batch: Any) -> Any:
        """Take rank 0's batch, since each rank shuffles in its own way."""
        leaves = tensors_in(batch)
        numbers = iter(self._peers.from_first([t for t in leaves if t.dtype != tf.string], "batch"))
        values = iter([self._first_text(t) if t.dtype == tf.string else next(numbers) for t in leaves])
        return map_tensors(lambda _: next(values), batch)

    def looking_whole(self, batch: Any) -> Any:
        """Return a batch as a step under data parallelism takes it."""
        if state.mode is Mode.PER_RANK:
            raise UnsupportedError(
                "Keras's fit and evaluate work on whole batches. Call them outside rt.per_rank."
            )
        leaves = tensors_in(batch)
        if any(rows_of(leaf) or tag_of(leaf) is Mark.TOTAL for leaf in leaves):
            return batch
        with plain():
            if any(map(self._peers.ops.is_global, leaves)):  # It was sharded for a model under another plan.
                return self._cut(map_tensors(self._placement.gather, batch))
            if self.from_arrays:
                return self._cut(self.agreed(batch))
            dense = [leaf for leaf in leaves if isinstance(leaf, tf.Tensor) and leaf.shape.rank]
            digests = _digests(dense, _count_rows(leaves))
            uneven = tf.nest.flatten([t for t in leaves if isinstance(t, _UNEVEN)], expand_composites=True)
            prints = [digests, *(tf.fingerprint(part[None]).numpy() for part in uneven)]
            counts, checksums = self._from_all(len(digests), checksum(prints))
            self._pass.contents = (self._pass.contents + int(digests.sum())) % (1 << 62)
            self._pass.has_differed |= len(set(checksums)) > 1
            if self._pass.has_differed and not self._pass.has_shares:
                raise ArgumentError(
                    "The ranks' batches differ, but nothing shows that their inputs hold different examples, "
                    + _SEVERAL_TIMES
                )
            return self._joined(batch, counts) if self._pass.has_differed else self._cut(batch)

    def without_padding(self, batch: Any, real: np.ndarray) -> Any:
        """Return the real rows of a padded batch, given a bool for each of its rows."""
        if self._peers.size == 1:
            return map_tensors(lambda t: t[real] if t.shape.rank else t, batch)
        counts = [int(part.sum()) for part in np.split(real, self._peers.size)]
        with plain():
            own = map_tensors(lambda t: t[: counts[self._peers.index]] if t.shape.rank else t, batch)
            return self._joined(own, counts)

    def end_pass(self) -> None:
        """Check that all ranks have come to the end, and have not all read the same rows."""
        ended, self._pass = self._pass, _Pass(self._pass.from_arrays, self._pass.has_shares)
        _, contents = self._from_all(_FINISHED, ended.contents)
        if ended.has_differed and len(set(contents)) == 1:
            raise ArgumentError(f"Every rank has read the same rows in another order, {_SEVERAL_TIMES}")

    def _from_all(self, rows: int, digest: int) -> tuple[list[int], list[int]]:
        counts, checksums = map(list, zip(*gather(self._peers, [rows, digest]), strict=True))
        if min(counts) == _FINISHED != max(counts):
            raise ArgumentError(
                f"Rank {counts.index(_FINISHED)} has run out of batches while rank "
                f"{counts.index(max(counts))} has more. Give every rank the same number of batches, as "
                "rt.shard_batch does, or set steps_per_epoch."
            )
        return counts, checksums

    def _cut(self, batch: Any) -> Any:
        rows, size, index = _count_rows(tensors_in(batch)), self._peers.size, self._peers.index
        if rows < size:
            return self._map_rows(batch, as_whole)
        counts = [len(part) for part in np.array_split(range(rows), size)]
        start = sum(counts[:index])
        return self._map_rows(batch, lambda t: as_rows(self._moves, t[start : start + counts[index]], counts))

    def _joined(self, own: Any, counts: list[int]) -> Any:
        if any(isinstance(leaf, _UNEVEN) for leaf in tensors_in(own)):
            raise UnsupportedError(
                "fit and evaluate cannot join ragged or sparse tensors that differ between ranks. Make them "
                "dense, or give all ranks the same batches."
            )
        if min(counts) > 0:
            return self._map_rows(own, lambda tensor: as_rows(self._moves, tensor, counts))
        longest = max(counts)
        real = np.concatenate([np.arange(longest) < count for count in counts])

        def of_all(tensor: tf.Tensor) -> tf.Tensor:
            padded = self._peers.ops.pad(tensor, 0, longest - len(tensor))
            whole = self._moves.whole(as_rows(self._moves, padded, [longest] * len(counts)), asked=True)
            return whole[real]

        return self._cut(self._map_rows(own, of_all))

    def _map_rows(self, batch: Any, function: Callable[[tf.Tensor], tf.Tensor]) -> Any:
        def apply(leaf: Any) -> Any:
            if isinstance(leaf, _UNEVEN):
                return leaf  # Every rank has it whole.
            tensor = tf.convert_to_tensor(leaf)
            return function(tensor) if tensor.shape.rank else tensor

        return map_tensors(apply, batch)

    def _first_text(self, tensor: tf.Tensor) -> tf.Tensor:
        rows = len(tensor)
        return self._moves.whole(as_rows(self._moves, tensor, [rows] * self._peers.size), asked=True)[:rows]


def map_tensors(function: Callable[[Any], Any], batch: Any) -> Any:
    """Apply a function to the leaves of a batch that are present."""
    return keras.tree.map_structure(lambda leaf: None if _is_absent(leaf) else function(leaf), batch)


def tensors_in(batch: Any) -> list[Any]:
    """Return the leaves of a batch that are present, as tensors."""
    leaves = [leaf for leaf in keras.tree.flatten(batch) if not _is_absent(leaf)]
    return [leaf if tf.is_tensor(leaf) else tf.constant(leaf) for leaf in leaves]


def _is_absent(leaf: Any) -> bool:
    return leaf is None or isinstance(leaf, tf.experimental.Optional)


def _is_rearranged(data: Any) -> bool:
    """Whether a dataset's batches are only the rows of the arrays that it holds, in some order."""
    if not isinstance(data, tf.data.Dataset):
        return False
    parts = _private.parts_of_dataset(data)
    tensors = [tensor for part in parts for tensor in _private.slices_in(part) or ()]
    return (
        all(any(word in type(part).__name__ for word in _REARRANGING) for part in parts)
        and all(tensor.dtype not in (tf.variant, tf.resource) for tensor in tensors)
        and all(isinstance(spec, tf.TensorSpec) for spec in tf.nest.flatten(data.element_spec))
    )


def _count_rows(leaves: list[Any]) -> int:
    counts = {leaf.shape[0] for leaf in leaves if leaf.shape.rank}
    if len(counts) != 1:
        raise ArgumentError(f"The tensors of a batch need one number of rows, but have {sorted(counts)}.")
    return counts.pop()


def _digests(dense: list[tf.Tensor], rows: int) -> np.ndarray:
    """Return a 32-bit checksum of each row."""
    if not rows or not dense:
        return np.zeros(rows, np.int64)
    prints = tf.fingerprint(tf.concat(list(map(tf.fingerprint, dense)), 1)).numpy()
    return np.ascontiguousarray(prints[:, :4]).view(np.uint32)[:, 0].astype(np.int64)
