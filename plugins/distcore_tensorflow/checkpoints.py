"""Tensors, variables, Keras layers and generators in checkpoints. Variables are updated one at a time."""

import itertools
import re
from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import keras
import numpy as np
import tensorflow as tf

from distcore import ArgumentError
from distcore.backend import Heap, Tiling
from distcore.backend.checkpoints import Cell, Checkpoints, Dims, Node, Opaque, Parts, window
from distcore.sharding import Tiled
from distcore.tensors import Tensor
from distcore_tensorflow import _private
from distcore_tensorflow.models.optimizer_state import Identity, KerasOptimizer
from distcore_tensorflow.models.parameters import MODELS, appearances, modules_in
from distcore_tensorflow.models.stored import is_sharded
from distcore_tensorflow.models.structure import forget_traces, is_plain_module, parts_of
from distcore_tensorflow.models.weight_files import KerasWeights
from distcore_tensorflow.tensors import VARIABLES, dense, storage

layers = keras.layers
_CONVOLUTIONS = (layers.Conv1D, layers.Conv2D, layers.Conv3D)
_TRANSPOSED = (layers.Conv1DTranspose, layers.Conv2DTranspose, layers.Conv3DTranspose)
_DEPTHWISE = (layers.DepthwiseConv1D, layers.DepthwiseConv2D)
_TRIM_BYTES = 16 << 20
_GENERATORS = (tf.random.Generator, keras.random.SeedGenerator)


class TensorFlowCheckpoints(Checkpoints):
    _built = 0
    """Bytes of new tensors since the heap was last trimmed."""

    def open(self, node: Any) -> Node | None:
        if isinstance(node, VARIABLES):
            return _variable(node)
        if isinstance(node, tf.Tensor | tf.IndexedSlices):
            return Cell(lambda: dense(node), lambda value: value)
        if isinstance(node, keras.Optimizer):
            return KerasOptimizer(node, _variable)
        if isinstance(node, _GENERATORS):
            return Parts({"": _seed(node.state)}, lambda _: node)
        if isinstance(node, keras.Metric):
            return Parts({str(i): _variable(each) for i, each in enumerate(node.variables)}, lambda _: node)
        return Parts(_contents(node), lambda _: _refreshed(node)) if isinstance(node, MODELS) else None

    def translators(self, node: Any) -> Mapping[str, KerasWeights]:
        return {"": KerasWeights(node)} if isinstance(node, keras.Layer) else {}

    @classmethod
    def generators(cls) -> Mapping[str, Opaque]:
        state = tf.random.get_global_generator().state
        return {
            "tensorflow": Opaque(lambda: state.numpy().tolist(), state.assign, random=True, local=True),
            "keras": Opaque(_keras_seed, _set_keras_seed, random=True, local=True),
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


def _refreshed(model: Any) -> Any:
    """`Normalization` computes with constants that it makes from its variables, as do traces of it."""
    stale = [layer for layer in modules_in(model) if isinstance(layer, layers.Normalization)]
    for layer in stale:
        layer.finalize_state()
    if stale:
        forget_traces(model)
    return model


def _seed(variable: Any) -> Cell:
    return attrs.evolve(_variable(variable), random=True, local=True)


def _contents(model: Any) -> dict[str, Cell]:
    if isinstance(model, keras.Layer) and not model.built and not model.variables:
        raise ArgumentError(f"{model.name!r} is not built. Call it once on a small batch first")
    # A new optimizer is built in this order, which `apply` assumes when it is given only gradients.
    order = {id(variable): index for index, variable in enumerate(getattr(model, "variables", ()))}
    cells = {}
    for path, owners in sorted(appearances(model), key=lambda found: order.get(id(found[1][-1][1]), -1)):
        variable, layer, name = owners[-1][1], owners[-2][1], path.rpartition(".")[2]
        cells[path] = attrs.evolve(
            _variable(variable),
            dims=_dims(layer, name, tf.TensorShape(variable.shape).rank or 0),
            flipped=name == "kernel" and isinstance(layer, _TRANSPOSED),
            position=_position(owners),
        )
    known = {cell.identity for cell in cells.values()}
    states = [v for part in parts_of(model) if isinstance(part, keras.Layer) for v in part.variables]
    states += [each.state for each in _private.members(model, _GENERATORS)] if is_plain_module(model) else []
    seeds = {cell.identity: cell for cell in map(_seed, states) if cell.identity not in known}
    return cells | {f"seed_generator_state.{number}": cell for number, cell in enumerate(seeds.values())}


def _position(owners: Sequence[tuple[str, Any]]) -> str | None:
    """Keras numbers unnamed layers and weights through the whole process, so they go by their order."""
    parts = []
    for (above, parent), (path, node) in itertools.pairwise(owners):
        part = path[len(above) :].lstrip(".")
        if isinstance(parent, keras.Layer) and part == getattr(node, "name", None) and _is_unnamed(node):
            own, inner = _private.contents_of(parent)
            siblings = own if isinstance(node, VARIABLES) else inner
            siblings = [each for each in siblings if not isinstance(each, layers.InputLayer)]
            if vars(parent).get(part) is not node:
                part = next((str(i) for i, each in enumerate(siblings) if each is node), part)
        parts.append(part)
    position = ".".join(parts)
    return None if position == owners[-1][0] else position


def _is_unnamed(node: Any) -> bool:
    return re.sub(r"_\d+$", "", node.name).replace("_", "") == type(node).__name__.lower().replace("_", "")


def _dims(layer: Any, name: str, ndim: int) -> Dims | None:
    if isinstance(layer, layers.EinsumDense):
        return _einsum_dims(layer.equation, name, ndim)
    if name == "embeddings" and isinstance(layer, layers.Embedding):
        return "in", "out"
    for kinds, features in (
        ((layers.Dense, *_CONVOLUTIONS), ("in", "out")),
        (_TRANSPOSED, ("out", "in")),
        (_DEPTHWISE, ("out", "out")),
    ):
        if name == "kernel" and isinstance(layer, kinds):
            return *window(ndim - 2), *features
    return None


def _einsum_dims(equation: str, name: str, ndim: int) -> Dims | None:
    """Only an equation that is a dense layer over several dimensions has a match elsewhere."""
    inputs, kernel, result = re.split(",|->", equation.replace("...", ""))
    summed = sum(letter not in result for letter in kernel)
    if any(letter not in result or letter in inputs for letter in kernel[summed:]):
        return None
    dims = ("in",) * summed * (name == "kernel") + ("out",) * (len(kernel) - summed)
    return dims if name in ("kernel", "bias") and len(dims) == ndim else None


def _keras_seed() -> list[int] | None:
    generator = _private.global_seed_generator()
    return None if generator is None else generator.state.numpy().tolist()


def _set_keras_seed(state: list[int] | None) -> None:
    if state is None:
        return
    if _private.global_seed_generator() is None:
        _private.set_global_seed_generator(keras.random.SeedGenerator(0))
    _private.global_seed_generator().state.assign(state)
