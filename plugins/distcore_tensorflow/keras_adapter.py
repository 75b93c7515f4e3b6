"""TensorFlow's side of Keras's `fit`, `evaluate` and `predict`."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.experimental import dtensor

from distcore import ArgumentError, UnsupportedError
from distcore.backend import Training
from distcore.sharding import Mesh
from distcore_keras import storage
from distcore_keras.adapter import Adapter, Evidence
from distcore_keras.feeding import DatasetInput, map_tensors, tensors_in
from distcore_keras.layers import metric_variables_in
from distcore_tensorflow import _private_datasets, _private_variables, datasets
from distcore_tensorflow.models.sharded_models import ShardedModels
from distcore_tensorflow.models.sharded_parameter import is_sharded, pin
from distcore_tensorflow.models.structure import forget_traces
from distcore_tensorflow.parallel.data.replicas import Replicas
from distcore_tensorflow.rows.batches import as_rows, as_whole
from distcore_tensorflow.rows.comm import BatchComm
from distcore_tensorflow.rows.draws import as_seeded
from distcore_tensorflow.rows.tags import Mode, Padded, Rows, is_collective, plain, state, tag_of
from distcore_tensorflow.sharded.layouts import is_dtensor
from distcore_tensorflow.transport.comparing import gather

_UNEVEN = (tf.RaggedTensor, tf.SparseTensor)


class _Batches(tf.distribute.DistributedDataset):
    """Keras iterates over such a dataset as it is, outside `tf.data`."""

    def __init__(self, batches: Callable[[], Iterator[Any]]) -> None:
        self._batches = batches

    def __iter__(self) -> Iterator[Any]:
        return self._batches()


class TensorFlowAdapter(Adapter):
    def __init__(
        self, training: Training, comm: BatchComm, replicas: Replicas, sharded: ShardedModels
    ) -> None:
        super().__init__(training)
        self._comm, self._replicas, self._sharded = comm, replicas, sharded

    def gather(self, numbers: Sequence[int]) -> list[list[int]]:
        return gather(self.peers, numbers)

    def is_sharded(self, value: Any) -> bool:
        if isinstance(value, tf.Tensor):
            return is_collective(tag_of(value)) or self.training.ops.is_global(value)
        return is_sharded(value)

    def evidence(self, data: Any) -> Evidence:
        return datasets.evidence(self.training, data) if isinstance(data, tf.data.Dataset) else Evidence()

    def as_input(self, batches: Callable[[], Iterator[Any]]) -> Any:
        return DatasetInput(_Batches(batches))

    def as_batch(self, given: Any) -> tuple[Any, int]:
        def convert(leaf: Any) -> Any:
            if isinstance(leaf, tf.experimental.Optional):
                return None
            return as_seeded(leaf) if tf.is_tensor(leaf) else tf.constant(leaf)

        if state.mode is Mode.PER_RANK:
            raise UnsupportedError(
                "Keras's fit and evaluate work on whole batches. Call them outside rt.per_rank."
            )
        batch = map_tensors(convert, given)
        parts = tf.nest.flatten(tensors_in(batch), expand_composites=True)
        with plain():
            return batch, 0 if any(map(self.is_sharded, parts)) else self.training.digest(parts)

    def real_rows(self, value: Any) -> np.ndarray | None:
        if isinstance(tag := tag_of(value), Padded):
            return np.repeat(tag.real, len(value) // len(tag.real))
        if not isinstance(tag, Rows) or tag.real is None or tag.dim:
            return None
        share = tag.own(len(value))
        return np.concatenate([np.arange(share) < real for (real,) in self.gather([int(share * tag.real)])])

    def from_first(self, batch: Any, sizes_of_first: Callable[[list[int]], list[int]]) -> Any:
        leaves = tensors_in(batch)
        parts = tf.nest.flatten(leaves, expand_composites=True)
        with plain():
            sent = [
                tf.io.decode_raw(tf.io.serialize_tensor(t), tf.uint8) if t.dtype == tf.string else t
                for t in parts
            ]
            sizes = iter(sizes_of_first([size for tensor in sent for size in tensor.shape]))
            shapes = [[next(sizes) for _ in tensor.shape] for tensor in sent]
            sent = [
                t if t.shape == shape else tf.zeros(shape, t.dtype)
                for t, shape in zip(sent, shapes, strict=True)
            ]
            with self.peers.agreed():
                arrived = self.peers.from_first(sent)
            parts = [
                tf.io.parse_tensor(first.numpy().tobytes(), tf.string) if own.dtype == tf.string else first
                for own, first in zip(parts, arrived, strict=True)
            ]
        # Without its sizes, which a ragged or sparse tensor would keep from this rank's own.
        specs = [_private_datasets.without_sizes(tf.type_spec_from_value(leaf)) for leaf in leaves]
        firsts = iter(tf.nest.pack_sequence_as(specs, parts, expand_composites=True))
        return map_tensors(lambda _: next(firsts), batch)

    def shard(self, batch: Any, counts: list[int] | None = None) -> Any:
        leaves, size, index = tensors_in(batch), self.peers.size, self.peers.index
        if len(rows := sorted({leaf.shape[0] for leaf in leaves if len(leaf.shape)})) != 1:
            raise ArgumentError(f"The tensors of a batch need one number of rows, but have {rows}.")
        if counts is None:
            counts = [len(part) for part in np.array_split(range(rows[0]), size)]
            own = slice(sum(counts[:index]), sum(counts[: index + 1]))
            return _map_rows(
                lambda t: as_rows(self._comm, t[own], counts) if min(counts) else as_whole(t), batch
            )
        if any(isinstance(leaf, _UNEVEN) for leaf in leaves):
            raise UnsupportedError(
                "fit and evaluate cannot join ragged or sparse tensors that differ between ranks. Make them "
                "dense, or give all ranks the same batches."
            )
        if min(counts):
            return _map_rows(lambda tensor: as_rows(self._comm, tensor, counts), batch)
        return self.shard(_map_rows(functools.partial(self._of_all_ranks, counts), batch))

    def take_in(self, model: Any, mesh: Mesh | None) -> None:
        if mesh is None:
            self._replicas.take_in(model)
        elif not all(map(is_sharded, variables := metric_variables_in([model]))):
            self._sharded.replicate(variables, mesh)

    def compare_replicas(self, model: Any, occasion: str) -> None:
        self._replicas.drift.compare(occasion, model.weights, [model.optimizer])

    def compile(self, step: Callable[[Any], Any], mesh: Mesh, eager: bool) -> Callable[[Any], Any]:
        def replicate(result: Any) -> tf.Tensor:
            tensor = tf.convert_to_tensor(result)
            if tf.executing_eagerly() and not is_dtensor(tensor):
                return tensor
            return pin(tensor, self._sharded.placer.grid(mesh).whole(tensor.shape.rank))

        def whole(batch: Any) -> Any:
            return map_tensors(replicate, step(batch))

        # Unlike Keras's own, this function is traced for each size of batch, since DTensor needs to know it.
        run = whole if eager else tf.function(whole, autograph=False)
        return lambda batch: map_tensors(lambda t: dtensor.unpack(t)[0] if is_dtensor(t) else t, run(batch))

    def forget_traces(self, model: Any) -> None:
        forget_traces(model)

    @contextlib.contextmanager
    def unsharded(self, variables: Sequence[Any], keep: bool) -> Iterator[None]:
        with plain(), contextlib.ExitStack() as stack:
            for variable in {id(each): each for each in map(storage, filter(is_sharded, variables))}.values():
                value = variable.numpy()
                if keep:
                    ordinary = tf.Variable(value, dtype=variable.dtype)
                    stack.enter_context(_private_variables.standing_for(variable, ordinary))
            yield

    def _of_all_ranks(self, counts: list[int], own: tf.Tensor) -> tf.Tensor:
        """Gather the ranks' rows, of which some have none."""
        longest = max(counts)
        padded = as_rows(self._comm, self.peers.ops.pad(own, 0, longest - len(own)), [longest] * len(counts))
        return self._comm.whole(padded, asked=True)[np.concatenate([np.arange(longest) < n for n in counts])]


def _map_rows(function: Callable[[tf.Tensor], tf.Tensor], batch: Any) -> Any:
    """Apply a function to the dense tensors with rows. Every rank keeps the others whole."""

    def apply(leaf: Any) -> Any:
        tensor = leaf if isinstance(leaf, _UNEVEN) else tf.convert_to_tensor(leaf)
        return function(tensor) if isinstance(tensor, tf.Tensor) and tensor.shape.rank else tensor

    with plain():
        return map_tensors(apply, batch)
