"""Storing a model and its optimizers as a layout says: a replica in each process, or else DTensors."""

from collections.abc import Callable
from typing import Any

import attrs
import tensorflow as tf

from distcore import ArgumentError, UnsupportedError
from distcore.allreduce import Reduction
from distcore.backend import Network, ParallelModel, Parameter
from distcore.tensors import nest
from distcore_keras import Model, storage
from distcore_keras.fitting import Fitting
from distcore_keras.layers import check_built, variables_in
from distcore_keras.optimizers import state_of
from distcore_keras.parameters import Described
from distcore_tensorflow.models.redirected import Redirected
from distcore_tensorflow.models.sharded_models import ShardedModels, check_reduction
from distcore_tensorflow.models.sharded_parameter import ParameterLayout, is_sharded
from distcore_tensorflow.models.structure import (
    MODELS,
    STRUCTURE,
    as_source,
    forget_traces,
    parts_of,
    trainable_in,
)
from distcore_tensorflow.parallel.data.replicas import Replicas
from distcore_tensorflow.rows.batches import note_dtensors
from distcore_tensorflow.tensors import VARIABLES
from distcore_tensorflow.transport.comparing import copy_from_first, gather


@attrs.frozen
class Models:
    """What the distributed models of one runtime have in common."""

    network: Network
    replicas: Replicas
    sharded: ShardedModels
    fitting: Fitting
    patch_framework: Callable[[], None]

    def close(self) -> None:
        """Leave the models as they were before they were distributed."""
        for part in (self.replicas, self.fitting, self.sharded):
            part.close()


class TensorFlowModel(ParallelModel):
    """Variables change in place. Only tensors in a nest are replaced, by variables."""

    techniques = "distcore_tensorflow.parallel"

    def __init__(
        self, models: Models, model: Any, optimizer: Any, reduction: Reduction, may_split: bool
    ) -> None:
        if not tf.executing_eagerly():
            raise UnsupportedError("distribute cannot be traced. Call it outside tf.function.")
        self.models, self._reduction = models, reduction
        leaves, rebuild = nest.flatten(models.network.ops, model)
        self._leaves = [self._as_model(model, leaf) for leaf in leaves]
        self.model = rebuild(self._leaves)
        self._parts = [part for each in self._leaves for part in parts_of(each)]
        self.keras_models = [part for part in self._parts if isinstance(part, Model)]
        self._given, _ = nest.flatten(models.network.ops, optimizer)
        for each in self._given:
            if not hasattr(each, "variables"):
                raise ArgumentError(
                    f"distribute: the optimizer is a {type(each).__name__}. Pass a Keras optimizer, or none."
                )
        self.described: list[Described] = []
        """Empty unless the plan may split the model, which then has to be built."""
        if may_split:
            check_built(self._parts)
            self.described = STRUCTURE.describe(self.model)
        self.parameter_layouts: dict[str, ParameterLayout] = {}
        """The layouts of the described variables by path, if they are DTensors."""

    def parameters(self) -> list[Parameter]:
        return [each.parameter for each in self.described]

    def check(self) -> None:
        if not self.layout.is_data_parallel:
            check_built(self._parts)
            check_reduction(self._reduction)

    def store(self) -> None:
        models, is_replica = self.models, self.layout.is_data_parallel
        models.patch_framework()
        optimizers = self._optimizers_built_alike()
        if not is_replica or any(isinstance(storage(each), Redirected) for each in variables_in(self._parts)):
            forget_traces(self._leaves)
        if is_replica:
            models.sharded.remove(self._parts, optimizers)
            models.replicas.add(self._leaves, self._reduction)
            for optimizer in optimizers:
                copy_from_first(models.network.world(), state_of(optimizer), "optimizer")
        else:
            note_dtensors()
            models.replicas.remove(self._leaves)
            self.parameter_layouts = models.sharded.add(self._parts, optimizers, self.described, self.layout)

    def _as_model(self, tree: Any, leaf: Any) -> Any:
        ops = self.models.network.ops
        leaf = as_source(ops, tree, leaf, "distribute")
        if ops.is_tensor(leaf) and ops.is_global(leaf) and not is_sharded(leaf):
            raise ArgumentError(
                f"distribute: model{nest.path_of(ops, tree, leaf)} is sharded already. "
                "Pass ordinary variables or tensors."
            )
        if not isinstance(leaf, MODELS + VARIABLES):
            return tf.Variable(leaf, trainable=leaf.dtype.is_floating)
        if not parts_of(leaf):
            raise ArgumentError(
                f"distribute: the {type(leaf).__name__} has no variables yet. Call it once first."
            )
        return leaf

    def _optimizers_built_alike(self) -> list[Any]:
        """Return the optimizers that all ranks have. Only rank 0 may have built one, to load a checkpoint."""
        candidates = [(optimizer, self._leaves) for optimizer in self._given]
        for each in self.keras_models:
            own = getattr(each, "optimizer", None)
            candidates.append((None if own in self._given else own, [each]))
        optimizers = []
        for optimizer, owners in candidates:
            built = getattr(optimizer, "built", None)
            states = gather(self.models.network.world(), [optimizer is not None, bool(built)])
            if all(present for present, _ in states):
                if built is False and any(elsewhere for _, elsewhere in states):
                    optimizer.build(trainable_in(owners))
                optimizers.append(optimizer)
        return optimizers
