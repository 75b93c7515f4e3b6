"""Fully sharded data parallelism: gathering parameters just before use, and reducing gradients at once.

Left alone, XLA gathers all parameters at the start of a step, keeps them for the backward pass, and reduces
all gradients whole in one operation at the end, so that a fully sharded step needs room for the model twice.
Only the flow of data restrains it. So the step is recorded and replayed: each use of a parameter reads it
anew, from a shard that has been made to depend on the work before it. A plan with
``reshard_after_forward=False`` leaves the order to XLA.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn, Literal
from jax.sharding import NamedSharding, PartitionSpec

from distcore.sharding import Tiled
from distcore_jax import _private
from distcore_jax.jaxprs import record, variables
from distcore_jax.models import trees
from distcore_jax.models.exchange import Exchanges
from distcore_jax.models.sharded_parameter import ParameterLayout
from distcore_jax.models.trees import Path
from distcore_jax.parallel.model import JaxModel

FSDP_MIN_ELEMENTS = 2**18
"""Smaller parameters are not worth a second gather and the wait."""

_VIEWS = frozenset(
    ("convert_element_type", "copy", "pad", "reshape", "sharding_constraint", "slice", "squeeze", "transpose")
)
"""Operations on one array that are cheap to repeat."""


def apply(model: JaxModel) -> None:
    """Have the shared-memory kernel gather the parameters, where it can. `schedule_gathers` orders them."""
    model.registry.exchanges = Exchanges


def schedule_gathers(
    step: Callable[..., Any],
    layouts: dict[Path, ParameterLayout],
    exchanges: Callable[..., Exchanges] | None,
    params: Any,
    *args: Any,
) -> Any:
    """Return ``step(params, *args)``, whose result ends with the gradients of `params`.

    `exchanges` makes what evaluates the step, if the shared-memory kernel may take part.
    """
    found: list[tuple[ParameterLayout | None, int]] = []
    trees.map_tensors(lambda path, tensor: found.append((layouts.get(path), _storage(tensor).ndim)), params)
    # An outer scan leaves only a slice of a parameter.
    known = {i: stored for i, (stored, ndim) in enumerate(found) if stored and len(stored.shape) == ndim}
    large = [i for i, stored in known.items() if math.prod(stored.shape) >= FSDP_MIN_ELEMENTS]
    gathered = [i for i in large if known[i].is_gathered and known[i].reshard_after_forward]
    leaves = jax.tree.leaves(params)
    is_whole_step = _private.is_staging() and not jax.sharding.get_abstract_mesh().manual_axes
    if not (large if exchanges else gathered) or not is_whole_step or len(found) != len(leaves):
        return step(params, *args)
    program, build = record(lambda params: step(params, *args), params)
    jaxpr, evaluate = program.jaxpr, _private.apply_equation
    gradients = jaxpr.outvars[-len(leaves) :]
    if exchanges:
        parameters = {jaxpr.invars[i]: stored for i, stored in known.items()}
        evaluate = exchanges(jaxpr, parameters, variables(gradients)).apply
    shards = {jaxpr.invars[i]: known[i] for i in gathered}
    awaited = variables([gradients[i] for i in gathered])
    return build(_GatherScheduler(jaxpr, [*program.consts, *leaves], shards, awaited, evaluate).run())


class _GatherScheduler:
    """Replays a recorded step, in which each gather waits for the work before it."""

    def __init__(
        self,
        jaxpr: Jaxpr,
        values: Sequence[Any],
        shards: Mapping[Any, ParameterLayout],
        gradients: Collection[Any],
        apply: Callable[[JaxprEqn, list[Any]], list[Any]],
    ) -> None:
        self._jaxpr = jaxpr
        self._shards = shards
        self._known = dict(zip([*jaxpr.constvars, *jaxpr.invars], values, strict=True))
        self._deferred: dict[Any, JaxprEqn | None] = dict.fromkeys(shards)
        """The shards, and the views of them with their equations."""
        self._gradients = set(gradients)
        self._apply = apply
        self._views: dict[Any, list[JaxprEqn]] = defaultdict(list)
        self._earlier: list[jax.Array] = []
        """What the next gather waits for."""

    def run(self) -> list[Any]:
        rest = []
        for equation in self._jaxpr.eqns:
            inputs = variables(equation.invars)
            if equation.primitive.name not in _VIEWS or len(inputs) != 1:
                rest.append(equation)
            elif inputs[0] in self._deferred:
                self._deferred[equation.outvars[0]] = equation
            else:
                self._views[inputs[0]].append(equation)
        for variable, value in list(self._known.items()):
            self._define(variable, value)
        for equation in rest:
            inputs = variables(equation.invars)
            if any(each in self._deferred for each in inputs):
                if equation.primitive.name == "size_read":  # It needs no values, and so no gather.
                    continue
                self._earlier += [self._known[each] for each in inputs if each not in self._deferred]
            self._evaluate(equation)
        return [self._read(each) for each in self._jaxpr.outvars]

    def _evaluate(self, equation: JaxprEqn) -> None:
        results = self._apply(equation, [self._read(each) for each in equation.invars])
        for variable, value in zip(equation.outvars, results, strict=True):
            self._define(variable, value)

    def _define(self, variable: Any, value: Any) -> None:
        """Views follow at once, since the last of them may be the constraint that reduces a gradient."""
        self._known[variable] = value
        if variable in self._gradients:
            self._earlier.append(value)
        for equation in self._views.pop(variable, ()):
            self._evaluate(equation)

    def _read(self, variable: Any) -> Any:
        if isinstance(variable, Literal):
            return variable.val
        if variable not in self._deferred:
            return self._known[variable]
        if (equation := self._deferred[variable]) is None:
            earlier = [lax.stop_gradient(each) for each in self._earlier if _is_numeric(each)]
            shard = self._known[variable]
            return self._after(self._shards[variable], shard, earlier) if earlier else shard
        return self._apply(equation, [self._read(each) for each in equation.invars])[0]

    def _after(self, stored: ParameterLayout, shard: jax.Array, earlier: list[jax.Array]) -> jax.Array:
        if stored.mesh.devices.flat[0].platform != "cpu":
            self._earlier = []
            return lax.optimization_barrier((shard, earlier))[0]
        # XLA drops barriers before it orders a CPU program, but cannot tell that an odd number is not 0.
        totals: Any = sum(_own_totals(stored, each) for each in earlier)
        self._earlier = [totals]
        is_odd = (lax.bitcast_convert_type(totals, jnp.int32) | 1) != 0
        dim = stored.gathered_dims[0]
        copies, left = divmod(shard.shape[dim], len(totals))
        keep = (
            jnp.all(is_odd) if left else lax.broadcast_in_dim(jnp.repeat(is_odd, copies), shard.shape, [dim])
        )
        return jnp.where(keep, shard, jnp.zeros_like(shard))


def _own_totals(stored: ParameterLayout, value: jax.Array) -> jax.Array:
    """Return a sum for each share of the batch. If the rows come first, that takes no exchange."""
    shares = math.prod(stored.mesh.shape[axis] for axis in stored.batch_axes)
    if value.size and value.ndim and not len(value) % shares:
        parts = value.reshape(shares, -1, *value.shape[1:])
        totals = jnp.sum(parts, tuple(range(1, parts.ndim)), jnp.float32)
    else:
        totals = jnp.full(shares, jnp.sum(value, dtype=jnp.float32))
    return lax.with_sharding_constraint(totals, NamedSharding(stored.mesh, PartitionSpec(stored.batch_axes)))


def _storage(tensor: Any) -> Any:
    return tensor.storage if isinstance(tensor, Tiled) else tensor


def _is_numeric(value: Any) -> bool:
    kinds = (jnp.floating, jnp.integer)
    return isinstance(value, jax.Array) and any(jnp.issubdtype(value.dtype, kind) for kind in kinds)
