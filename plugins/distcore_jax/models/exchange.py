"""Moving the exchanges of a step under a plan from XLA's partitioner to the shared-memory kernel.

Three kinds of equation become per-device code: the gathering of a parameter, a sum over a split dimension of
one, and the sum of its gradient over the batch. That code states the layouts that it expects, so a wrong
guess costs an exchange but cannot change the answer.
"""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn, Literal
from jax.sharding import PartitionSpec

from distcore.allreduce import Group
from distcore.backend import Network
from distcore.tensors import FLOATS
from distcore_jax import _private
from distcore_jax.mesh import MeshRegion
from distcore_jax.models.sharded_parameter import ParameterLayout

_SAME_DIMENSIONS = ("convert_element_type", "sharding_constraint")
_SAME_ELEMENTS = (*_SAME_DIMENSIONS, "reduce_sum", "reshape", "squeeze", "transpose")
"""If they keep the size."""
_SUMS = {
    "dot_general": (lax.dot_general, ("dimension_numbers", "precision", "preferred_element_type")),
    "reduce_sum": (lax.reduce_sum, ("axes",)),
}
"""Each with the parameters that hold for a shard too."""

Axes = tuple[str, ...]


class Exchanges:
    """Evaluates the equations of one recorded step."""

    def __init__(
        self,
        network: Network,
        batch_rows: Collection[int],
        jaxpr: Jaxpr,
        parameters: Mapping[Any, ParameterLayout],
        gradients: Collection[Any],
    ) -> None:
        """`parameters` and `gradients` are variables of the program. All lie on one mesh."""
        self._ops = network.ops
        self._batch_rows = batch_rows
        stored = next(iter(parameters.values()))
        mesh = stored.tiling.spec.mesh
        self._native = stored.mesh
        self._region = MeshRegion(network, mesh, stored.mesh, mesh.axis_names)
        self._axes = tuple(axis for axis in mesh.axis_names if stored.mesh.shape[axis] > 1)
        self._batch_axes = tuple(axis for axis in self._axes if axis in stored.batch_axes)
        self._parameters = {key: each for key, each in parameters.items() if not each.tiling.is_padded}
        self._gathers: dict[Any, ParameterLayout] = {}
        for equation in jaxpr.eqns:
            if equation.primitive.name in _SAME_DIMENSIONS and (known := self._layout(equation.invars[0])):
                if known.is_gathered and equation.params.get("sharding") == known.in_use:
                    self._gathers[equation.outvars[0]] = known
                else:
                    self._parameters[equation.outvars[0]] = known
        self._gradients = set(gradients)
        for equation in reversed(jaxpr.eqns):
            if equation.primitive.name in _SAME_ELEMENTS and equation.outvars[0] in self._gradients:
                source = equation.invars[0]
                if not isinstance(source, Literal) and source.aval.size == equation.outvars[0].aval.size:
                    self._gradients.add(source)

    def apply(self, equation: JaxprEqn, operands: list[Any]) -> list[Any]:
        """Do what `_private.apply_equation` does."""
        result = None
        if equation.primitive.name in _SUMS:
            result = self._sum(equation, operands)
        elif equation.outvars and equation.outvars[0] in self._gathers:
            result = self._gather(self._gathers[equation.outvars[0]], *operands)
        return _private.apply_equation(equation, operands) if result is None else [result]

    def _gather(self, stored: ParameterLayout, shard: jax.Array) -> jax.Array | None:
        dim, *others = stored.gathered_dims
        axes = stored.axes_of(dim)
        if others or not set(axes) <= set(self._batch_axes):
            return None

        def gather(group: Group, shard: jax.Array) -> jax.Array:
            return self._ops.join(group.all_gather(shard), dim)

        return self._per_device(gather, axes, [stored.sharding.spec], stored.in_use.spec, [shard])

    def _sum(self, equation: JaxprEqn, operands: list[Any]) -> jax.Array | None:
        if equation.outvars[0].aval.dtype.name not in FLOATS or (split := self._split_of(equation)) is None:
            return None
        function, names = _SUMS[equation.primitive.name]

        def add_up(group: Group, *shards: jax.Array) -> jax.Array:
            return group.all_reduce([function(*shards, **{n: equation.params[n] for n in names})], "sum")[0]

        dims, axes = split
        specs = [PartitionSpec(*[None] * dim, axes) for dim in dims]
        return self._per_device(add_up, axes, specs, PartitionSpec(), operands)

    def _split_of(self, equation: JaxprEqn) -> tuple[tuple[int, ...], Axes] | None:
        """Return each operand's dimension, if the sum is over one that is split between all devices."""
        is_product = equation.primitive.name == "dot_general"
        sides = equation.params["dimension_numbers"][0] if is_product else [equation.params["axes"]]
        for dims in zip(*sides, strict=True):
            for variable, dim in zip(equation.invars, dims, strict=True):
                stored = self._layout(variable)
                if stored and not stored.is_gathered and set(stored.axes_of(dim)) == set(self._axes):
                    return dims, stored.axes_of(dim)
            size = equation.invars[0].aval.shape[dims[0]]
            is_rows = (size in self._batch_rows or len(sides[0]) == 1) and size % self._native.size == 0
            if is_rows and equation.outvars[0] in self._gradients and self._batch_axes == self._axes:
                return dims, self._axes
        return None

    def _per_device(
        self, function: Callable[..., Any], axes: Axes, inputs: Any, output: Any, operands: list[Any]
    ) -> jax.Array | None:
        if not self._region.shares_memory(axes) or not all(each.size for each in operands):
            return None

        def body(*shards: jax.Array) -> jax.Array:
            return function(self._region.peers(axes).fastest(shards), *shards)

        with jax.sharding.use_abstract_mesh(self._native.abstract_mesh):
            mapped = jax.shard_map(
                body, mesh=self._native, in_specs=tuple(inputs), out_specs=output, check_vma=False
            )
            return mapped(*operands)

    def _layout(self, variable: Any) -> ParameterLayout | None:
        return None if isinstance(variable, Literal) else self._parameters.get(variable)
