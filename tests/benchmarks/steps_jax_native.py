"""Compiled code on JAX alone."""

import jax
import jax.numpy as jnp
import numpy as np
import steps_jax_models as models
from jax import lax
from jax.flatten_util import ravel_pytree
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

AXIS = "devices"


def _line(place):
    return Mesh(np.array(jax.devices()[: place.size]), (AXIS,), (AxisType.Auto,))


def _spec(layout, path, array):
    if layout == "fsdp":
        return P(AXIS) if array.ndim == 2 else P()
    if layout == "data-parallel":
        return P()
    if path[-2].key in models.BY_OUTPUT:
        return P(None, AXIS) if array.ndim == 2 else P(AXIS)
    return P(AXIS) if array.ndim == 2 and path[-2].key in models.BY_INPUT else P()


def _placed(array, sharding):
    return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)


def train(place, layout, way, blocks=None):
    mesh, (losses, params, batch) = _line(place), models.build(layout, place.size, blocks)
    whole = NamedSharding(mesh, P())
    rows = whole if layout == "tensor-parallel" else NamedSharding(mesh, P(AXIS))
    shardings = jax.tree.map_with_path(lambda *leaf: NamedSharding(mesh, _spec(layout, *leaf)), params)

    @jax.value_and_grad
    def value_and_grad(params, x, y):
        if way == "gathered":  # Left alone, XLA may move activations instead.
            params = lax.with_sharding_constraint(params, whole)
        return jnp.mean(losses(params, x, y))

    def per_device(*arguments):
        flat, unravel = ravel_pytree(value_and_grad(*arguments))
        return unravel(lax.pmean(flat, AXIS))

    specs = {"in_specs": (P(), P(AXIS), P(AXIS)), "out_specs": P(), "check_vma": False}
    chosen = jax.shard_map(per_device, mesh=mesh, **specs) if way == "fused" else value_and_grad
    if place.size == 1:
        return models.training(chosen, *jax.device_put((params, batch)))
    params, batch = jax.tree.map(_placed, params, shardings), [_placed(each, rows) for each in batch]
    return models.training(chosen, params, batch, shardings)


def all_reduce(place, count, donate):
    mesh = _line(place)
    own = models.own_part(count, place.rank)
    tensor = jax.make_array_from_process_local_data(NamedSharding(mesh, P(AXIS)), own)
    specs = {"in_specs": P(AXIS), "out_specs": P(AXIS), "check_vma": False}
    return models.reducing(jax.shard_map(lambda x: lax.psum(x, AXIS), mesh=mesh, **specs), tensor, donate)
