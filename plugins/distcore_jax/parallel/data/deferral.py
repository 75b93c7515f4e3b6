"""What a gradient reduction keeps on each device between steps: deferred gradients and rounding errors."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from distcore.allreduce import Reduction
from distcore_jax import _private
from distcore_jax.sharded import arrays


def references(reduction: Reduction, mesh: Mesh, parameters: Sequence[Any]) -> dict[tuple[str, int], Any]:
    """Return, by the keys of the reduction's memory, references with one row on each device."""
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
    memory, previous = references(reduction, mesh, leaves), []
    for i, gradient in enumerate(leaves):
        stored = memory[Reduction.STORED, i]
        rows = stored[...]
        previous.append(jnp.mean(rows, 0))
        stored[...] = arrays.lay_out_like(jnp.broadcast_to(gradient, rows.shape), rows)
    return structure.unflatten(previous)
