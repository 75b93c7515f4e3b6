"""Linear maps whose transpose is given, for both modes of autodiff. `jax.custom_vjp` has only one."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.sharding import PartitionSpec

from distcore.backend import require_owner_thread

Map = Callable[[jax.Array], jax.Array]

_tangent = Primitive("linear_map")
"""Holds the map back until JAX has decided whether to apply or to transpose it."""


def linear(forward: Map, adjoint: Map, tensor: jax.Array) -> jax.Array:
    """Return `forward(tensor)`. Neither function may close over a traced value."""

    def derivative(primals: Any, tangents: Any) -> Any:
        result = function(*primals)
        return result, _tangent.bind(*tangents, forward=forward, adjoint=adjoint, kind=jax.typeof(result))

    function = jax.custom_jvp(lambda value: forward(value))
    function.defjvp(derivative)
    return function(tensor)


def _apply(tensor: jax.Array, *, forward: Map, adjoint: Map, kind: Any) -> jax.Array:
    require_owner_thread("The derivative of a sharded operation")
    return forward(tensor)


def _transpose(cotangent: Any, operand: Any, *, forward: Map, adjoint: Map, kind: Any) -> list[jax.Array]:
    require_owner_thread("The gradient of a sharded operation")
    return [linear(adjoint, forward, cotangent)]


def _batch(operands: Any, dims: Any, *, forward: Map, adjoint: Map, kind: Any) -> tuple[jax.Array, int]:
    stacked = jnp.moveaxis(operands[0], dims[0], 0)
    sharding = kind.sharding.update(spec=PartitionSpec(None, *kind.sharding.spec))
    kind = kind.update(shape=(len(stacked), *kind.shape), sharding=sharding)
    return _tangent.bind(stacked, forward=jax.vmap(forward), adjoint=jax.vmap(adjoint), kind=kind), 0


_tangent.def_impl(_apply)
_tangent.def_abstract_eval(lambda operand, *, forward, adjoint, kind: kind)
ad.deflinear2(_tangent, _transpose)
batching.primitive_batchers[_tangent] = _batch
mlir.register_lowering(_tangent, mlir.lower_fun(_apply, multiple_results=False))
