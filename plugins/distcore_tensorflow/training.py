"""Data-parallel training on ordinary variables, one replica in each process."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from distcore.allreduce import Reduction
from distcore.backend import Network, Training
from distcore.errors import ArgumentError, UnsupportedError
from distcore.tensors import Tensor, nest
from distcore_tensorflow import _private
from distcore_tensorflow.fitting import Fitting
from distcore_tensorflow.gradients import average, local_gradients, tapes
from distcore_tensorflow.placing import Placer
from distcore_tensorflow.replicas import Replicas, gather, parts_of
from distcore_tensorflow.tensors import VARIABLES, dense, storage

_MODELS = (keras.Layer, tf.Module)
_MEAN = Reduction("mean")


class TensorFlowTraining(Training):
    def __init__(self, network: Network, placer: Placer) -> None:
        super().__init__(network)
        self._placer = placer
        self._peers = network.world()
        self._replicas = Replicas(self._peers)
        self._fitting = Fitting(self._peers)
        self._wrappers: contextlib.ExitStack | None = None

    def close(self) -> None:
        """Leave tapes and models as they were before any was distributed."""
        self._replicas.close()
        self._fitting.close()
        if self._wrappers:
            self._wrappers.close()

    def distribute(self, model: Any, optimizer: Any, reduction: Reduction) -> tuple[Any, Any]:
        if not tf.executing_eagerly():
            raise UnsupportedError("distribute cannot be traced. Call it outside tf.function.")
        leaves, rebuild = nest.flatten(self.ops, model)
        models = [self._as_model(model, leaf) for leaf in leaves]
        optimizers, _ = nest.flatten(self.ops, optimizer)
        for given in optimizers:
            if not hasattr(given, "variables"):
                raise ArgumentError(
                    f"distribute: the optimizer is a {type(given).__name__}. Pass a Keras optimizer, or none."
                )
        self._replicas.add(models, reduction)
        if self._peers.size > 1:
            for given in optimizers:
                self._copy_optimizer(given, _trainable(models))
            for part in (part for each in models for part in parts_of(each) if isinstance(part, keras.Model)):
                self._fitting.add(part)
                own = getattr(part, "optimizer", None)
                self._copy_optimizer(None if own in optimizers else own, part.trainable_variables)
        # One process too needs dense gradients: Keras's optimizers treat repeated sparse indices differently.
        if self._wrappers is None:
            self._wrappers = contextlib.ExitStack()
            self._wrappers.enter_context(tapes.averaging(self._peers, self._replicas.reductions))
        return rebuild(models), optimizer

    def value_and_grad(self, loss_fn: Callable[..., Any], has_aux: bool) -> Callable[..., Any]:
        @tf.autograph.experimental.do_not_convert
        @functools.wraps(loss_fn, updated=())
        def evaluate(model: Any, /, *args: Any, **kwargs: Any) -> Any:
            leaves, rebuild = nest.flatten(self.ops, model)
            leaves = [self._as_source(model, leaf, "value_and_grad") for leaf in leaves]
            with tf.GradientTape() as tape:
                tape.watch([x for x in map(storage, leaves) if tf.is_tensor(x) and x.dtype.is_floating])
                value = _private.with_autograph(loss_fn)(rebuild(leaves), *args, **kwargs)
            loss = self._loss_in(value, has_aux)
            # Only now, because the call may have built the model.
            wanted = [list(x.trainable_variables) if isinstance(x, _MODELS) else x for x in leaves]
            sources = tf.nest.flatten(wanted)
            with local_gradients():
                gradients = tape.gradient(loss, [storage(source) for source in sources])
            if self.ops.is_global(loss):  # It spans the processes already, and so do its gradients.
                pairs = zip(gradients, sources, strict=True)
                gradients = [
                    g if g is None else self._placer.lay_out_like(dense(g), dense(s)) for g, s in pairs
                ]
                return value, rebuild(tf.nest.pack_sequence_as(wanted, gradients))
            reductions = [found or _MEAN for found in self._replicas.reductions(sources)]
            gradients = average(self._peers, sources, gradients, reductions)
            return self._average_scalars(value), rebuild(tf.nest.pack_sequence_as(wanted, gradients))

        return evaluate

    def sum_over_batch(self, partial: Tensor) -> Tensor:
        return partial if self.ops.is_global(partial) else super().sum_over_batch(partial)

    def _as_source(self, tree: Any, leaf: Any, caller: str) -> Any:
        if isinstance(leaf, _MODELS) or self.ops.is_tensor(leaf):
            return leaf
        if isinstance(leaf, np.ndarray | np.generic):
            return self.ops.from_numpy(np.asarray(leaf))
        raise ArgumentError(
            f"{caller}: model{nest.path_of(self.ops, tree, leaf)} is a {type(leaf).__name__}. "
            "Pass a Keras model, a tf.Module, or a nest of variables or tensors."
        )

    def _as_model(self, tree: Any, leaf: Any) -> Any:
        leaf = self._as_source(tree, leaf, "distribute")
        if self.ops.is_tensor(leaf) and self.ops.is_global(leaf):
            raise ArgumentError(
                f"distribute: model{nest.path_of(self.ops, tree, leaf)} is sharded already. "
                "Pass ordinary variables or tensors."
            )
        if not isinstance(leaf, _MODELS + VARIABLES):
            return tf.Variable(leaf, trainable=leaf.dtype.is_floating)
        if not parts_of(leaf):
            raise ArgumentError(
                f"distribute: the {type(leaf).__name__} has no variables yet. Call it once first."
            )
        return leaf

    def _copy_optimizer(self, optimizer: Any, trainable: Sequence[Any]) -> None:
        """Take rank 0's state, which only it may have, for instance after it loaded a checkpoint."""
        built = getattr(optimizer, "built", None)
        states = gather(self._peers, [optimizer is not None, bool(built)])
        if not all(present for present, _ in states):
            return
        if built is False and any(elsewhere for _, elsewhere in states):
            optimizer.build(trainable)
        variables = optimizer.variables
        self._replicas.copy_from_first(variables() if callable(variables) else variables, "optimizer")

    def _loss_in(self, value: Any, has_aux: bool) -> tf.Tensor:
        if has_aux and not (isinstance(value, tuple | list) and len(value) == 2):
            raise ArgumentError("value_and_grad: with has_aux=True, the function must return (loss, aux).")
        loss = value[0] if has_aux else value
        if not _is_float_scalar(loss):
            kind = f"{loss.dtype.name} of shape {loss.shape}" if tf.is_tensor(loss) else type(loss).__name__
            raise ArgumentError(
                f"value_and_grad: the loss is a {kind}. Return a floating scalar, such as rt.mean gives, "
                "or (loss, aux) with has_aux=True."
            )
        return loss

    def _average_scalars(self, tree: Any) -> Any:
        leaves, rebuild = nest.flatten(self.ops, tree)
        scalars = [i for i, leaf in enumerate(leaves) if _is_float_scalar(leaf)]
        means = _MEAN(self._peers, [self.ops.operand(leaves[i]) for i in scalars])
        for i, mean in zip(scalars, means, strict=True):
            leaves[i] = mean
        return rebuild(leaves)


def _is_float_scalar(value: Any) -> bool:
    return isinstance(value, tf.Tensor) and value.dtype.is_floating and value.shape.rank == 0


def _trainable(models: Sequence[Any]) -> list[Any]:
    found = [
        x for model in models for x in (model.trainable_variables if isinstance(model, _MODELS) else [model])
    ]
    return [variable for variable in found if variable.trainable]
