"""Tensors, variables, Keras layers and generators in checkpoints. Variables are updated one at a time."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from distcore import ArgumentError
from distcore.backend import Heap, Tiling
from distcore.backend.checkpoints import Cell, Checkpoints, Node, Opaque, Parts
from distcore.sharding import Tiled
from distcore.tensors import Tensor
from distcore_keras import Layer, storage
from distcore_keras.checkpoints import GLOBAL_SEED, SeedGenerator, as_seed, model_cells, open_state, refresh
from distcore_keras.layers import layers_among, variables_in
from distcore_keras.optimizer_state import Identity
from distcore_keras.weight_files import KerasWeights
from distcore_tensorflow import _private
from distcore_tensorflow.models.sharded_parameter import is_sharded
from distcore_tensorflow.models.structure import MODELS, STRUCTURE, forget_traces, parts_of
from distcore_tensorflow.tensors import VARIABLES, dense

_TRIM_BYTES = 16 << 20


class TensorFlowCheckpoints(Checkpoints):
    _built = 0
    """Bytes of new tensors since the heap was last trimmed."""

    def open(self, node: Any) -> Node | None:
        if isinstance(node, VARIABLES):
            return _variable(node)
        if isinstance(node, tf.Tensor | tf.IndexedSlices):
            return Cell(lambda: dense(node), lambda value: value)
        if isinstance(node, tf.random.Generator):
            return Parts({"": as_seed(_variable(node.state))}, lambda _: node)
        return _open_model(node) if isinstance(node, MODELS) else open_state(node, _variable)

    def translators(self, node: Any) -> Mapping[str, KerasWeights]:
        return {"": KerasWeights(node, STRUCTURE)} if isinstance(node, Layer) else {}

    @classmethod
    def generators(cls) -> Mapping[str, Opaque]:
        state = tf.random.get_global_generator().state
        return {
            "tensorflow": Opaque(lambda: state.numpy().tolist(), state.assign, random=True, local=True),
            "keras": GLOBAL_SEED,
        }

    def build(self, shards: Sequence[np.ndarray], like: Tensor, tiling: Tiling | None) -> Tensor:
        if not self.ops.on_cpu(like):
            return super().build(shards, like, tiling)
        self._built += sum(shard.nbytes for shard in shards)
        # Replaced values are freed into the heaps of TensorFlow's threads, where glibc would keep them.
        if self._built >= _TRIM_BYTES:
            Heap.trim_after(self._built)
            self._built = 0
        with tf.device("CPU:0"):
            tensors = [tf.constant(shard) for shard in shards]
        return tensors[0] if tiling is None else self.sharding.from_shards(tensors, tiling.storage_spec)


def _variable(variable: Any) -> Cell:
    held = storage(variable)
    if held is None:
        raise ArgumentError(f"its variable {variable.name!r} has no value yet. Call the model once first")

    def get() -> Any:
        with _private.stop_recording():
            return held.as_stored() if is_sharded(held) else dense(held)

    def put(value: Any) -> Any:
        if is_sharded(held):
            held.write_padded("assign", value.storage if isinstance(value, Tiled) else value)
        else:
            held.assign(value, read_value=False)
        return variable

    # A variable whose shape was left open takes a tensor of any size.
    is_open = not is_sharded(held) and not held.shape.is_fully_defined()
    any_shape = Opaque(get, put) if is_open else None
    return Cell(get, put, Identity(id(held), variable), any_shape=any_shape)


def _open_model(model: Any) -> Parts:
    def finish(_: Any) -> Any:
        if refresh(STRUCTURE.modules_in(model)):
            forget_traces(model)
        return model

    states = variables_in(layers_among(parts_of(model)))
    if not isinstance(model, Layer):
        states += [each.state for each in _private.members(model, (tf.random.Generator, SeedGenerator))]
    return Parts(model_cells(model, STRUCTURE, states, _variable), finish)
