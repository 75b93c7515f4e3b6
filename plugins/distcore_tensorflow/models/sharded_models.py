"""Laying models out under a plan that splits something. DTensor then splits their computation."""

import contextlib
from collections.abc import Sequence
from typing import Any

from distcore import UnsupportedError
from distcore.allreduce import Reduction
from distcore.backend import Layout, Training
from distcore.sharding import Mesh, ShardingSpec
from distcore_keras import Optimizer, storage
from distcore_keras.layers import UnbuiltLayers, metric_variables_in, variables_in
from distcore_keras.optimizers import state_of
from distcore_keras.parameters import Described
from distcore_tensorflow.models.fallbacks import Fallbacks
from distcore_tensorflow.models.op_layouts import guiding_ops, window_rules
from distcore_tensorflow.models.optimizers import following_parameters, state_layouts
from distcore_tensorflow.models.ordinary_values import comparing, updating_once
from distcore_tensorflow.models.redirected import Redirected, make_ordinary
from distcore_tensorflow.models.sharded_parameter import ParameterLayout, adopt
from distcore_tensorflow.rows.comm import BatchComm
from distcore_tensorflow.sharded import workarounds
from distcore_tensorflow.sharded.placing import Placer
from distcore_tensorflow.transport.comparing import copy_from_first

_COMPILERS_OWN = (Reduction("mean"), Reduction("mean", "native"))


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
    """One runtime's models whose variables are DTensors."""

    def __init__(self, training: Training, placer: Placer, comm: BatchComm) -> None:
        self._training, self.placer, self._comm = training, placer, comm
        self._unbuilt = UnbuiltLayers()
        self._has_models = False
        self._patches = contextlib.ExitStack()
        placer.on_first_mesh = self._patch

    def close(self) -> None:
        """Leave TensorFlow and Keras as they were."""
        self._unbuilt.close()
        self._patches.close()

    def add(
        self, parts: Sequence[Any], optimizers: Sequence[Any], described: Sequence[Described], layout: Layout
    ) -> dict[str, ParameterLayout]:
        """Shard layers, variables and optimizers in place. Return the described variables' layouts."""
        if not all(isinstance(optimizer, Optimizer) for optimizer in optimizers):
            raise UnsupportedError("distribute: this plan can split only the state of a Keras 3 optimizer.")
        if not self._has_models:
            self._has_models = True
            self._patch()
        self._unbuilt.refuse_weights(parts)
        scalar = self._layout((), ShardingSpec.replicated(layout.mesh))
        by_path = {p.path: self._layout(p.shape, layout.specs[p.path]) for _, p, _ in described}
        variables = [*variables_in(parts), *metric_variables_in(parts)]
        pairs = {id(storage(v)): (v, scalar.whole(tuple(v.shape))) for v in variables}
        pairs |= {id(storage(variable)): (variable, by_path[p.path]) for variable, p, _ in described}
        self._adopt_all(list(pairs.values()))
        for optimizer in optimizers:
            self._adopt_all(state_layouts(optimizer, scalar))
        return by_path

    def replicate(self, variables: Sequence[Any], mesh: Mesh) -> None:
        """Put rank 0's values of some variables on every device of a mesh."""
        self._adopt_all([(v, self._layout(v.shape, ShardingSpec.replicated(mesh))) for v in variables])

    def remove(self, parts: Sequence[Any], optimizers: Sequence[Any]) -> None:
        """Give every process the whole of those that are sharded."""
        self._unbuilt.forget(parts)
        state = [variable for optimizer in optimizers for variable in state_of(optimizer)]
        for variable in (*variables_in(parts), *state, *metric_variables_in(parts)):
            make_ordinary(storage(variable))

    def _layout(self, shape: Sequence[int], spec: ShardingSpec) -> ParameterLayout:
        return ParameterLayout(self._training.placement, self.placer, shape, spec)

    def _patch(self) -> None:
        """Patch the ops on DTensors. The first model does it again, since these have to be outermost."""
        workarounds.allow_stateless_ops()
        self._patches.close()
        enter = self._patches.enter_context
        fallbacks = Fallbacks(self._comm, self._training.placement, self.placer)
        enter(following_parameters(self._adopt_all))
        enter(fallbacks.in_force())
        enter(guiding_ops(fallbacks, window_rules(self._training, self.placer) if self._has_models else {}))
        enter(updating_once(self.placer))
        enter(comparing(self._comm, self.placer))

    def _adopt_all(self, pairs: Sequence[tuple[Any, ParameterLayout]]) -> None:
        ordinary = [variable for variable, _ in pairs if not isinstance(storage(variable), Redirected)]
        copy_from_first(self._comm.peers, ordinary, "model or optimizer")
        for variable, layouts in pairs:
            adopt(storage(variable), layouts)
