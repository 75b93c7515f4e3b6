"""Keras's `fit`, `evaluate` and `predict` on global batches, for a model with sharded variables."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf
from tensorflow.experimental import dtensor

from distcore.allreduce import Peers
from distcore.sharding import ShardingSpec
from distcore_tensorflow import _private
from distcore_tensorflow.models.feeding import Feeding
from distcore_tensorflow.models.files import export
from distcore_tensorflow.models.fitting import Takeover
from distcore_tensorflow.models.optimizers import Adopt
from distcore_tensorflow.models.stored import Holding, is_sharded, pin
from distcore_tensorflow.sharded.layouts import is_dtensor

_KINDS = ("train", "test", "predict")


class GlobalFitting(Takeover):
    """Runs a model's own steps on DTensors, so that its losses and metrics are those of one device."""

    def __init__(self, peers: Peers, feeding: Feeding, adopt_all: Adopt) -> None:
        super().__init__()
        self._peers = peers
        self._feeding = feeding
        self._adopt_all = adopt_all

    def add(self, model: keras.Model, rows: ShardingSpec, scalar: Holding) -> None:
        """Take over a model's functions. `scalar` is the holding of any variable on its mesh."""
        self.remove(model)
        self._patches.wrap(model, "export", functools.partial(export, self._peers, model))
        for kind in _KINDS:
            make = functools.partial(self._make, model, kind, rows, scalar)
            self._patches.wrap(model, f"make_{kind}_function", make)

    def _make(
        self, model: keras.Model, kind: str, rows: ShardingSpec, scalar: Holding, _: Any, force: bool = False
    ) -> Any:
        name = f"{kind}_function"
        if not force and getattr(model, name) is not None:
            return getattr(model, name)
        step = _giving_ordinary_tensors(getattr(model, f"{kind}_step"), scalar, model.run_eagerly)

        def steps(iterator: Iterator[Any]) -> Any:
            logs = None
            for batch in itertools.islice(iterator, model.steps_per_execution):
                batch = self._feeding.global_rows(batch, rows)
                _private.symbolic_build(model, batch)
                if not all(map(is_sharded, model.metrics_variables)):
                    self._adopt_all([(v, scalar.whole(tuple(v.shape))) for v in model.metrics_variables])
                logs = step(batch)
            if logs is None:
                raise StopIteration
            return logs

        def predict(batches: Sequence[Any]) -> Any:
            results = [step(self._feeding.global_rows(batch, rows)) for batch in batches]
            return keras.tree.map_structure(lambda *parts: tf.concat(parts, 0), *results)

        setattr(model, name, predict if kind == "predict" else steps)
        return getattr(model, name)


def _giving_ordinary_tensors(
    step: Callable[[Any], Any], scalar: Holding, eager: bool
) -> Callable[[Any], Any]:
    def replicate(result: Any) -> tf.Tensor:
        tensor = tf.convert_to_tensor(result)
        if tf.executing_eagerly() and not is_dtensor(tensor):
            return tensor
        return pin(tensor, dtensor.Layout.replicated(scalar.stored.mesh, tensor.shape.rank))

    def ordinary(result: tf.Tensor) -> tf.Tensor:
        return dtensor.unpack(result)[0] if is_dtensor(result) else result

    def whole(batch: Any) -> Any:
        return keras.tree.map_structure(replicate, step(batch))

    # Unlike Keras's own, this function is traced for each size of batch, since DTensor needs to know it.
    run = whole if eager else tf.function(whole, autograph=False)
    return lambda batch: keras.tree.map_structure(ordinary, run(batch))
