"""Gradients computed shard by shard, and reduced by the algorithm that the user chose."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from distcore import UnsupportedError
from distcore.allreduce import Reduction
from distcore.backend import Lane, Network
from distcore.tensors import FLOATS, StateCell
from distcore_jax import _private
from distcore_jax.collectives import AxisEngine, axis_peers
from distcore_jax.guards.local_values import LocalValues
from distcore_jax.models.structure import Objective
from distcore_jax.parallel.data import rows
from distcore_jax.sharded import arrays
from distcore_jax.transport.failures import reporting

DATA = "data"
_CACHED_PROGRAMS = 32


class ShardedGradients:
    """Runs `jax.value_and_grad` inside `jax.shard_map` over the data axis."""

    def __init__(self, network: Network, mesh: Mesh, local_values: LocalValues) -> None:
        self._ops = network.ops
        self._mesh = mesh
        self._topology = network.topology
        self._local_values = local_values
        self._processes = network.world(Lane.BACKGROUND) if mesh.size == network.world_size else None
        """If each device is a process, shared memory can stand in for the axis."""
        self._programs: dict[Any, Any] = {}

    def __call__(self, objective: Objective, batch_rows: int, reduction: Reduction) -> Any:
        """Return what `jax.value_and_grad` gives for the objective, or raise `rows.Inseparable`.

        Arguments with `batch_rows` rows are split. A wrong guess cannot change the answer.
        """
        inputs = objective.params, objective.arguments, objective.state
        whole, result = _trace(objective, inputs)
        if getattr(result[0], "shape", None) != () or not jnp.issubdtype(result[0].dtype, jnp.floating):
            raise rows.Inseparable("its loss is not a float scalar")
        if any(each.dtype.name not in FLOATS for each in whole.in_avals[: len(jax.tree.leaves(inputs[0]))]):
            raise rows.Inseparable(f"its parameters are not all of {', '.join(FLOATS)}")
        split = [each.shape[:1] == (batch_rows,) for each in objective.arguments]
        specs = [PartitionSpec(DATA) if flag else PartitionSpec() for flag in split]
        dims: list[int | None] = []

        whole_spec, rows_spec = PartitionSpec(), PartitionSpec(DATA)
        references = _references(reduction, self._mesh, jax.tree.leaves(inputs[0]))

        def program(memory: Any, constants: list[Any], inputs: Any) -> Any:
            memory, gradients, same, by_rows = jax.shard_map(
                functools.partial(self._on_shard, objective, whole, reduction, dims),
                mesh=self._mesh,
                in_specs=(rows_spec, whole_spec, (whole_spec, specs, whole_spec)),
                out_specs=(rows_spec, whole_spec, whole_spec, rows_spec),
                check_vma=False,
            )(memory, constants, inputs)
            outputs = [same[i] if d is None else jnp.moveaxis(by_rows[i], 0, d) for i, d in enumerate(dims)]
            return memory, (jax.tree.unflatten(jax.tree.structure(result), outputs), gradients)

        if _private.is_eager():
            self._local_values.require_same("value_and_grad", {}, whole)
            run = functools.partial(self._run_now, program, reduction)
        else:
            run = _without_derivative(program)
        memory = {key: reference[...] for key, reference in references.items()}
        memory, answer = run(memory, whole.consts, inputs)
        for key, reference in references.items():
            reference[...] = memory[key]
        return answer

    def _on_shard(
        self,
        objective: Objective,
        whole: ClosedJaxpr,
        reduction: Reduction,
        dims: list[int | None],
        memory: dict[Any, jax.Array],
        constants: list[Any],
        inputs: Any,
    ) -> Any:
        """Return memory, gradients, and the outputs without and with rows, whose `dims` it records."""
        shards = self._mesh.size
        part, _ = _trace(objective, inputs)
        rows.check(whole, part, shards)
        dims[:] = [
            rows.row_dim(*pair, shards) for pair in zip(whole.jaxpr.outvars, part.jaxpr.outvars, strict=True)
        ]
        peers = axis_peers(self._ops, AxisEngine(DATA), shards, self._processes)
        peers = attrs.evolve(peers, topology=self._topology)
        cells = {key: StateCell(row[0]) for key, row in memory.items()}
        reduction = attrs.evolve(reduction, memory=cells)
        exact_sum = reduction.for_scalars("sum")

        def add_up(partial: jax.Array) -> jax.Array:
            return _as_total(shards, partial, exact_sum(peers, [lax.stop_gradient(partial)])[0])

        def forward(params: Any) -> tuple[jax.Array, Any]:
            values = [*constants, *jax.tree.leaves((params, *inputs[1:]))]
            outputs = rows.evaluate(whole.jaxpr, part.jaxpr, values, add_up, shards)
            return outputs[0], outputs

        gradients, outputs = jax.grad(forward, has_aux=True)(inputs[0])
        leaves, structure = jax.tree.flatten(gradients)
        keys = range(len(leaves))
        if reduction.defer:  # What is reduced then waits for nothing in this step's backward pass.
            leaves = reduction.delayed(self._ops, leaves, keys)
        gradients = structure.unflatten(reduction(peers, leaves, overwrite=True, keys=keys))
        same = {i: outputs[i] for i, dim in enumerate(dims) if dim is None}
        by_rows = {i: jnp.moveaxis(outputs[i], dim, 0) for i, dim in enumerate(dims) if dim is not None}
        return {key: cell.read()[None] for key, cell in cells.items()}, gradients, same, by_rows

    def _run_now(self, program: Callable[..., Any], reduction: Reduction, *args: Any) -> Any:
        """Run eagerly. Each call is traced afresh, as eager code expects, but compiled only if it is new."""
        lowered = jax.jit(program).lower(*args)
        key = lowered.as_text(), lowered.in_tree, lowered.out_tree, id(reduction)
        compiled, _ = self._programs.pop(key, None) or (lowered.compile(), None)
        self._programs[key] = compiled, reduction
        if len(self._programs) > _CACHED_PROGRAMS:
            del self._programs[next(iter(self._programs))]
        with reporting("value_and_grad"):
            return jax.block_until_ready(compiled(*args))


def _trace(objective: Objective, inputs: Any) -> tuple[ClosedJaxpr, Any]:
    try:
        # A new function each time, or JAX would answer from its cache.
        return jax.make_jaxpr(lambda *args: objective(*args), return_shape=True)(*inputs)
    except Exception as error:  # If the fault is the function's own, running it whole raises it again.
        raise rows.Inseparable(f"tracing it for a shard raised {type(error).__name__}") from error


def _without_derivative(program: Callable[..., Any]) -> Any:
    """Refuse second derivatives, for which `_as_total` is wrong."""

    def refuse(primals: Any, tangents: Any) -> Any:
        raise UnsupportedError(
            "A compiled rt.value_and_grad cannot be differentiated again. Apply jax.jit last, or use "
            "jax.value_and_grad for the inner gradient."
        )

    guarded = jax.custom_jvp(program)
    guarded.defjvp(refuse)
    return guarded


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _as_total(shards: int, partial: jax.Array, total: jax.Array) -> jax.Array:
    """Return the total, with a gradient whose mean over the shards is that of the total."""
    return total


@_as_total.defjvp
def _as_total_jvp(shards: int, primals: Any, tangents: Any) -> Any:
    return primals[1], tangents[0] * shards


def _references(reduction: Reduction, mesh: Mesh, parameters: Sequence[Any]) -> dict[tuple[str, int], Any]:
    """Return the deferred gradients and rounding errors that a reduction keeps, with a row per device."""
    kinds = [Reduction.STORED] * reduction.defer + [Reduction.RESIDUAL] * reduction.error_feedback
    sharding = NamedSharding(mesh, PartitionSpec(*mesh.axis_names))
    for kind in kinds if not reduction.memory else ():
        for i, parameter in enumerate(parameters):
            row = np.zeros((1, *parameter.shape), parameter.dtype)
            with _private.eagerly():
                rows = {device: arrays.on_device(row, device) for device in mesh.local_devices}
                zeros = arrays.assemble(rows, (mesh.size, *parameter.shape), sharding)
                reduction.memory[kind, i] = jax.new_ref(zeros)
    return reduction.memory


def delay_reduced(reduction: Reduction, mesh: Mesh, gradients: Any) -> Any:
    """Store gradients that are reduced already, and return the mean of those stored before."""
    leaves, structure = jax.tree.flatten(gradients)
    memory, previous = _references(reduction, mesh, leaves), []
    for i, gradient in enumerate(leaves):
        stored = memory[Reduction.STORED, i]
        rows = stored[...]
        previous.append(jnp.mean(rows, 0))
        stored[...] = arrays.lay_out_like(jnp.broadcast_to(gradient, rows.shape), rows)
    return structure.unflatten(previous)
