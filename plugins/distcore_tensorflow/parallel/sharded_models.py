"""Laying models out under a plan that splits something. DTensor then splits their computation."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any, NoReturn

import keras

from distcore import ArgumentError, UnsupportedError
from distcore.allreduce import Reduction
from distcore.backend import Layout, Training
from distcore.sharding import ShardingSpec
from distcore_tensorflow import _private
from distcore_tensorflow.models.feeding import Feeding
from distcore_tensorflow.models.global_fitting import GlobalFitting
from distcore_tensorflow.models.mixing import ordinary_code, right_results
from distcore_tensorflow.models.optimizer_state import state_of
from distcore_tensorflow.models.optimizers import following_parameters, holdings_of
from distcore_tensorflow.models.parameters import Described
from distcore_tensorflow.models.redirected import Redirected, make_ordinary
from distcore_tensorflow.models.replicas import Replicas
from distcore_tensorflow.models.stored import Holding, adopt
from distcore_tensorflow.models.structure import variables_in
from distcore_tensorflow.models.wrapping import Patches
from distcore_tensorflow.sharded.placing import Placer
from distcore_tensorflow.tensors import storage

_COMPILERS_OWN = (Reduction("mean"), Reduction("mean", "native"))
_BUILD_FIRST = "Call the model once on a small batch before rt.distribute, or in the factory of rt.create."


def check_built(parts: Sequence[Any]) -> None:
    """Refuse a Keras layer whose variables a plan could not see yet."""
    for part in parts:
        if isinstance(part, keras.Layer) and not part.built:
            raise ArgumentError(f"distribute: {part.name!r} is not built, as this plan needs. {_BUILD_FIRST}")


def check_reduction(reduction: Reduction) -> None:
    """Refuse what DTensor, which reduces the gradients, would ignore."""
    if reduction not in _COMPILERS_OWN:
        raise UnsupportedError(
            "distribute: under a plan that splits parameters or has a model axis, TensorFlow's compiler "
            "reduces the gradients. Leave out algorithm= and compression=, or use a data-parallel plan."
        )


def rows_under(layout: Layout) -> ShardingSpec:
    """Return how a batch is split. DTensor puts at most one axis on a dimension, so that is the longest."""
    return ShardingSpec(layout.mesh, (max(layout.batch_axes, key=layout.mesh.axis_size, default=None),))


class ShardedModels:
    """One runtime's models of this kind."""

    def __init__(self, training: Training, placer: Placer, replicas: Replicas, feeding: Feeding) -> None:
        self._holding = functools.partial(Holding, training.placement, placer)
        self._replicas = replicas
        self._fitting = GlobalFitting(training.network.world(), feeding, self._adopt_all)
        self._unbuilt = Patches()
        self._wrappers = contextlib.ExitStack()
        self._pending = [
            ordinary_code(training, placer),
            following_parameters(self._adopt_all),
        ]
        self._right_results = functools.partial(right_results, training, placer, feeding.moves)
        self._guards = contextlib.ExitStack()
        placer.on_first_mesh = self._guard_ops

    def close(self) -> None:
        """Leave TensorFlow and Keras as they were."""
        self._fitting.close()
        self._unbuilt.close()
        self._guards.close()
        self._wrappers.close()

    def add(
        self, parts: Sequence[Any], optimizers: Sequence[Any], described: Sequence[Described], layout: Layout
    ) -> dict[str, Holding]:
        """Shard layers, variables and optimizers in place. Return the described variables' layouts."""
        if not all(isinstance(optimizer, keras.Optimizer) for optimizer in optimizers):
            raise UnsupportedError("distribute: this plan can split only the state of a Keras 3 optimizer.")
        if self._pending:
            while self._pending:
                self._wrappers.enter_context(self._pending.pop())
            self._guard_ops()
        scalar, holdings = self._holding((), ShardingSpec.replicated(layout.mesh)), {}
        for variable in variables_in(parts):
            holdings[id(storage(variable))] = variable, scalar.whole(tuple(variable.shape))
        by_path = {p.path: self._holding(p.shape, layout.specs[p.path]) for _, p, _ in described}
        holdings |= {id(storage(variable)): (variable, by_path[p.path]) for variable, p, _ in described}
        for part in parts:
            if isinstance(part, keras.Layer):
                holdings |= {
                    id(storage(v)): (v, scalar.whole(tuple(v.shape))) for v in part.metrics_variables
                }
                self._guard(part)
        self._adopt_all(list(holdings.values()))
        for optimizer in optimizers:
            self._adopt_all(holdings_of(optimizer, scalar))
        return by_path

    def take_over_fit(self, model: keras.Model, layout: Layout) -> None:
        """Have a sharded model's ``fit``, ``evaluate`` and ``predict`` run on global batches."""
        self._fitting.add(model, rows_under(layout), self._holding((), ShardingSpec.replicated(layout.mesh)))

    def remove(self, parts: Sequence[Any], optimizers: Sequence[Any]) -> None:
        """Give every process the whole of those that are sharded."""
        variables = [*variables_in(parts), *(v for optimizer in optimizers for v in state_of(optimizer))]
        for part in parts:
            if isinstance(part, keras.Layer):
                variables += part.metrics_variables
                for layer in _private.layers_within(part):
                    self._unbuilt.restore(layer)
            if isinstance(part, keras.Model):
                self._fitting.remove(part)
        for variable in variables:
            make_ordinary(storage(variable))

    def _guard_ops(self) -> None:
        """Wrap DTensor's ops, with a plan or without, around whatever else wraps them by now."""
        self._guards.close()
        self._guards.enter_context(self._right_results())

    def _adopt_all(self, holdings: Sequence[tuple[Any, Holding]]) -> None:
        ordinary = [variable for variable, _ in holdings if not isinstance(storage(variable), Redirected)]
        self._replicas.copy_from_first(ordinary, "model or optimizer")
        for variable, holding in holdings:
            adopt(storage(variable), holding)

    def _guard(self, root: keras.Layer) -> None:
        for layer in _private.layers_within(root):
            if not layer.built and layer not in self._unbuilt:
                self._unbuilt.wrap(layer, "add_weight", functools.partial(_refuse_weight, layer.name))


def _refuse_weight(name: str, /, *args: Any, **kwargs: Any) -> NoReturn:
    raise ArgumentError(f"The layer {name!r} makes a weight after its model was sharded. {_BUILD_FIRST}")
