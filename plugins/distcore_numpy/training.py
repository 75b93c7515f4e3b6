"""Laying out a nest of arrays by a plan. The program computes any gradients by hand."""

from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from distcore.allreduce import Reduction
from distcore.backend import Training
from distcore.errors import UnsupportedError
from distcore.plans import Parameter, Plan, use_by_name
from distcore.tensors import Tensor, nest


def describe(model: Any) -> list[Parameter]:
    """Return a nest's arrays as parameters, with the roles that their names suggest."""
    parameters = []
    for leaf, path in zip(nest.flatten(None, model)[0], nest.dotted_paths(None, model), strict=True):
        array = leaf if hasattr(leaf, "dtype") else np.asarray(leaf)
        layer, _, name = path.rpartition(".")
        parameters.append(Parameter(array.shape, array.dtype.name, (use_by_name(layer, name, array.shape),)))
    return parameters


class NumpyTraining(Training):
    global_batches = True

    def distribute(self, model: Any, optimizer: Any, reduction: Reduction, plan: Plan) -> tuple[Any, Any]:
        parameters = describe(model)
        layout = self.lay_out(plan, parameters)
        if layout.is_data_parallel:
            return model, optimizer
        leaves, rebuild = nest.flatten(None, model)
        specs = [layout.specs[parameter.path] for parameter in parameters]
        return rebuild(list(map(self.placement.shard, leaves, specs))), optimizer

    def create(self, factory: Callable[[], Any], reduction: Reduction, plan: Plan) -> Any:
        """The one process holds all the shards anyway."""
        return self.distribute(factory(), None, reduction, plan)[0]

    def value_and_grad(self, *arguments: Any) -> NoReturn:
        raise UnsupportedError(
            "NumPy has no autodiff. Use the torch, jax or tensorflow backend for gradients."
        )

    def stepper(self, *arguments: Any) -> NoReturn:
        self.value_and_grad()

    def sum_of_squares(self, gradients: Any) -> Tensor:
        return super().sum_of_squares([np.asarray(gradient) for gradient in gradients])
