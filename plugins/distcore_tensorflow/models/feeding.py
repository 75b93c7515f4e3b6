"""What Keras's `fit` and `evaluate` can be fed, whatever the plan."""

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from distcore import ArgumentError
from distcore.backend import ShardedBatches, Training, require_owner_thread
from distcore.sharding import ShardingSpec
from distcore_tensorflow import _private
from distcore_tensorflow.models.files import with_one_writer
from distcore_tensorflow.models.replicas import Replicas, is_same_everywhere
from distcore_tensorflow.models.sharing import Sharing, map_tensors, tensors_in
from distcore_tensorflow.models.wrapping import Patches
from distcore_tensorflow.rows.moves import Moves
from distcore_tensorflow.rows.tags import rows_of, tag_of

_BESIDE_X = ("y", "sample_weight", "class_weight")


class _Batches(tf.distribute.DistributedDataset):
    def __init__(self, batches: Callable[[], Iterator[Any]]) -> None:
        self._batches = batches

    def __iter__(self) -> Iterator[Any]:
        return self._batches()


class _Adapter(_private.DataAdapter):
    """An input for `fit` whose batches reach the train function as they are, outside `tf.data`."""

    num_batches = None

    def __init__(self, batches: Callable[[], Iterator[Any]]) -> None:
        self._batches = batches

    def get_tf_dataset(self) -> _Batches:
        return _Batches(self._batches)


class Feeding:
    """Lets Keras read what `Runtime.shard_batches` gives, and splits the batches of global arrays."""

    def __init__(self, training: Training, moves: Moves, replicas: Replicas) -> None:
        self._training = training
        self._peers = moves.peers
        self.moves = moves
        self.replicas = replicas
        self.sharing = Sharing(moves, training.placement)
        self._patches = Patches()

    def add(self, model: keras.Model) -> None:
        """Take over a model's `fit`, `evaluate` and `predict`."""
        if model not in self._patches:
            for name in ("fit", "evaluate"):
                self._patches.wrap(model, name, self._run)
            self._patches.wrap(model, "predict", self._predict)

    def close(self) -> None:
        """Give the models their own methods back."""
        self._patches.close()

    def global_rows(self, batch: Any, rows: ShardingSpec) -> Any:
        """Return a batch as global tensors. One whose rows do not divide is left unsplit."""
        leaves = tensors_in(batch)
        if any(map(self._training.ops.is_global, leaves)):
            return batch
        if any(map(tag_of, leaves)):  # It was sharded for a model under another plan.
            batch = map_tensors(np.asarray, batch)
        elif self.sharing.from_arrays:
            batch = self.sharing.agreed(batch)
        elif not is_same_everywhere(self._peers, list(map(np.asarray, leaves))):
            raise ArgumentError(
                "The batch differs between ranks, and this plan needs global ones. Give all ranks the same "
                "data and seed its shuffling, or pass rt.shard_batches a function that reads one share."
            )
        return map_tensors(functools.partial(self._place, rows), batch)

    def _run(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        require_owner_thread("Keras's fit or evaluate")
        call = inspect.signature(method).bind(*args, **kwargs)
        given = call.arguments
        if isinstance(given.get("x"), ShardedBatches) and any(
            given.get(name) is not None for name in _BESIDE_X
        ):
            raise ArgumentError(
                "With rt.shard_batches, each batch is (x, y) or (x, y, sample_weight). "
                f"Leave out {', '.join(_BESIDE_X)}."
            )
        for name in ("x", "validation_data"):
            if isinstance(given.get(name), ShardedBatches):
                given[name] = self._as_input(functools.partial(self._batches, given[name]))
        for name in ("x", "y", "sample_weight", "validation_data"):
            if name in given:
                given[name] = self._gathered(given[name])
        if self._peers.size > 1 and not isinstance(given.get("callbacks"), keras.callbacks.CallbackList):
            given["callbacks"] = with_one_writer(self._peers, given.get("callbacks"))
        arrays = keras.tree.flatten([given.get(name) for name in ("x", "y", "sample_weight")])
        arrays = [array for array in arrays if array is not None]
        with self.sharing.reading(self._are_global(arrays, given.get("batch_size")), given.get("x")):
            return method(*call.args, **call.kwargs)

    def _predict(self, method: Callable[..., Any], /, x: Any, *args: Any, **kwargs: Any) -> Any:
        is_sharded = any(map(self._is_global, keras.tree.flatten(x)))
        return method(self._gathered(x) if is_sharded else x, *args, **kwargs)

    def _is_global(self, leaf: Any) -> bool:
        return isinstance(leaf, tf.Tensor) and self._training.ops.is_global(leaf)

    def _gathered(self, data: Any) -> Any:
        """Return a sharded batch as arrays, since Keras cuts batches of its own."""
        if not any(rows_of(leaf) or self._is_global(leaf) for leaf in keras.tree.flatten(data)):
            return data
        gather = self._training.placement.gather
        return map_tensors(lambda leaf: gather(leaf) if self._is_global(leaf) else np.asarray(leaf), data)

    def _as_input(self, batches: Callable[[], Iterator[Any]]) -> Any:
        if self._peers.size > 1 or self._training.rows is not None:
            return _Adapter(batches)
        # Keras runs its own train function here, which notices the end only of a dataset.
        signature = map_tensors(lambda t: tf.TensorSpec([None, *t.shape[1:]], t.dtype), next(batches()))
        return tf.data.Dataset.from_generator(batches, output_signature=signature)

    def _are_global(self, arrays: list[Any], batch_size: int | None) -> bool:
        if self._peers.size == 1:
            return False
        arrays = [np.asarray(a) if isinstance(a, tf.Tensor) or hasattr(a, "to_numpy") else a for a in arrays]
        arrays = [a.astype("S") if isinstance(a, np.ndarray) and _is_text(a) else a for a in arrays]
        numeric = all(isinstance(array, np.ndarray) and array.dtype.kind in "biufSU" for array in arrays)
        return is_same_everywhere(self._peers, [*arrays, np.array(batch_size or 0)] * numeric) and numeric

    def _batches(self, feed: ShardedBatches) -> Iterator[Any]:
        """Leave padding out again. Keras would count it in its means, whatever its weight."""
        for item in feed:
            yield self._without_padding(*item) if feed.remainder == "pad" else item

    def _without_padding(self, batch: Any, mask: tf.Tensor) -> Any:
        training = self._training
        real = training.placement.gather(mask) > 0
        if real.all():
            return batch
        if training.rows is None:
            return self.sharing.without_padding(batch, real)
        arrays = map_tensors(training.placement.gather, batch)
        return map_tensors(lambda a: self._place(training.rows, a[real] if a.ndim else a), arrays)

    def _place(self, rows: Any, value: Any) -> tf.Tensor:
        divides = len(value.shape) and value.shape[0] % rows.parts(0) == 0
        spec = rows if divides else ShardingSpec.replicated(rows.mesh)
        return self._training.placement.shard(np.asarray(value), spec)


def _is_text(array: np.ndarray) -> bool:
    return array.dtype == object and all(isinstance(each, bytes) for each in array.flat)
