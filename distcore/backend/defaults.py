"""What stands in for the parts that a backend leaves out."""

from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from distcore.allreduce import Reduction
from distcore.allreduce.transports import Auto
from distcore.backend.sharding import Sharding
from distcore.backend.training import Training
from distcore.errors import UnsupportedError
from distcore.parallel import ParallelModel
from distcore.parameters import Parameter, use_by_name
from distcore.plans import Plan
from distcore.tensors import Tensor, TensorOps, nest


class AbsentPartError(UnsupportedError):
    """The backend leaves out a whole part, which the conformance suite does not count as a failure."""

    def __init__(self, part: str) -> None:
        super().__init__(part)
        self.part = part

    def __str__(self) -> str:
        return f"This backend has no support for {self.part}. Use another backend."


class NoSharding(Sharding):
    """Every tensor is an ordinary one."""

    def describe(self, tensor: Tensor) -> None:
        return None

    def is_variable(self, native: object) -> bool:
        return False

    def _refuse(self, *arguments: Any, **options: Any) -> NoReturn:
        raise AbsentPartError("sharding")

    make_mesh = to_native = from_native = holds = from_shards = shards = _refuse
    constrain = per_device = new_variable = wrap_variable = _refuse


class _NestModel(ParallelModel):
    """The program computes on the stored tensors itself, so these three techniques need no step."""

    def __init__(self, training: Training, model: Any) -> None:
        self._training, self.model = training, model

    def parameters(self) -> list[Parameter]:
        return describe_nest(self.model, self._training.ops)

    def step(self, technique: str) -> Callable[[Any], None]:
        return (lambda model: None) if technique in ("tensor", "fsdp", "data") else super().step(technique)

    def store(self) -> None:
        ops, world = self._training.ops, self._training.network.world()
        if world.size == 1 and self.layout.is_data_parallel:
            return
        leaves, rebuild = nest.flatten(ops, self.model)
        if world.size > 1:
            leaves = [leaf if ops.is_tensor(leaf) else ops.from_numpy(np.asarray(leaf)) for leaf in leaves]
            leaves = Auto().group(world, leaves).broadcast(leaves, 0)
        if not self.layout.is_data_parallel:
            specs = [self.layout.specs[parameter.path] for parameter in self.parameters()]
            leaves = list(map(self._training.placement.shard, leaves, specs))
        self.model = rebuild(leaves)


class NestTraining(Training):
    """A model is a nest of tensors, and the program works out its gradients."""

    def distribute(self, model: Any, optimizer: Any, reduction: Reduction, plan: Plan) -> tuple[Any, Any]:
        self.parallelize(handle := _NestModel(self, model), plan)
        return handle.model, optimizer

    def create(self, factory: Callable[[], Any], reduction: Reduction, plan: Plan) -> Any:
        """Nothing can stop a factory of plain tensors from making them whole."""
        return self.distribute(factory(), None, reduction, plan)[0]

    def value_and_grad(self, *arguments: Any) -> NoReturn:
        raise UnsupportedError(
            "This backend has no autodiff. Use the torch, jax or tensorflow backend for gradients."
        )

    def stepper(self, *arguments: Any) -> NoReturn:
        self.value_and_grad()


def describe_nest(model: Any, ops: TensorOps | None = None) -> list[Parameter]:
    """Return a nest's tensors as parameters, with the roles that their names suggest."""
    parameters = []
    for leaf, path in zip(nest.flatten(ops, model)[0], nest.dotted_paths(ops, model), strict=True):
        array = leaf if hasattr(leaf, "dtype") else np.asarray(leaf)
        shape, dtype = (
            tuple(array.shape),
            ops.dtype(array) if ops and ops.is_tensor(array) else array.dtype.name,
        )
        layer, _, name = path.rpartition(".")
        parameters.append(Parameter(shape, dtype, (use_by_name(layer, name, shape),)))
    return parameters
