"""Laying arrays out under a sharding, whether they are concrete or traced."""

import itertools
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.core import Tracer
from jax.extend.core import Primitive
from jax.extend.mlir.dialects import sdy
from jax.interpreters import ad, batching, mlir
from jax.sharding import NamedSharding, PartitionSpec, Sharding, make_single_device_sharding

from distcore_jax import _private
from distcore_jax.sharded.linear import linear
from distcore_jax.tensors import own_copy


def on_device(array: np.ndarray, device: jax.Device) -> jax.Array:
    """Copy an array to a device, with its exact dtype."""
    return _private.adopt(own_copy(array, array.dtype), make_single_device_sharding(device), device, True)


def assemble(shards: Mapping[jax.Device, jax.Array], shape: tuple[int, ...], sharding: Sharding) -> jax.Array:
    """Make a global array of this process's shards, copying only those that lie on another device."""
    with jax.enable_x64(True), _private.eagerly():
        placed = [
            shard if shard.devices() == {device} else jax.device_put(shard, device)
            for device, shard in shards.items()
        ]
        return jax.make_array_from_single_device_arrays(shape, sharding, placed)


def capture(tensor: jax.Array) -> jax.Array:
    """Let compiled code use an array that spans processes: JAX closes over such a reference, but no array."""
    if isinstance(tensor, Tracer) or tensor.is_fully_addressable or not _private.is_staging():
        return tensor
    with _private.eagerly():
        reference = jax.new_ref(tensor)
    return reference[...]


def buffers(array: jax.Array) -> dict[jax.Device, jax.Array]:
    """Return what each device of this process holds."""
    return {shard.device: shard.data for shard in array.addressable_shards}


def lay_out(tensor: jax.Array, sharding: NamedSharding) -> jax.Array:
    """Constrain, differentiably, a global array or one that all processes hold alike."""
    if isinstance(tensor, Tracer) or _private.is_staging():
        return lax.with_sharding_constraint(reachable(tensor, sharding), sharding)
    if not tensor.size:  # Its buffers may have any shape, whatever its sharding says.
        empty = np.empty(sharding.shard_shape(tensor.shape), tensor.dtype)
        shards = {device: on_device(empty, device) for device in sharding.addressable_devices}
        return assemble(shards, tensor.shape, sharding)
    if tensor.sharding == sharding:
        return tensor
    if tensor.sharding.is_equivalent_to(sharding, tensor.ndim):
        return assemble(buffers(tensor), tensor.shape, sharding)
    if tensor.sharding.num_devices > 1:
        return jax.device_put(tensor, sharding)
    whole = tensor.addressable_data(0)
    parts = sharding.addressable_devices_indices_map(tensor.shape)
    return assemble({device: whole[index] for device, index in parts.items()}, tensor.shape, sharding)


def reachable(tensor: jax.Array, sharding: NamedSharding) -> jax.Array:
    """Return a value that a program on the sharding's devices, in their order, can take."""
    tensor = capture(tensor)
    value = _private.concrete_value(tensor)
    explicit = bool(jax.typeof(tensor).sharding.mesh.explicit_axes)
    if explicit and (value is None or _private.is_staging()):
        # Over automatic axes, this changes the value's type and leaves its layout open.
        with jax.sharding.use_abstract_mesh(sharding.mesh.abstract_mesh):
            return jax.sharding.reshard(tensor, PartitionSpec())
    if value is None or not value.committed:
        return tensor
    held = value.sharding
    if _private.device_order(held) == _private.device_order(sharding) and not explicit:
        return tensor
    if _private.is_off_mesh(held):
        return linear(_private.uncommit, lambda gradient: gradient, tensor)
    return linear(lambda t: lay_out(t, sharding), lambda gradient: lay_out(gradient, held), tensor)


def lay_out_like(tensor: jax.Array, model: jax.Array) -> jax.Array:
    """Give an array the layout of another of its shape, if that one is on a mesh."""
    if not isinstance(model, jax.Array) or tensor.dtype == jax.dtypes.float0:
        return tensor
    value = _private.concrete_value(model)
    if value is None:
        mesh = jax.typeof(model).sharding.mesh
        undecided = mesh.size > 1 and mesh.are_all_axes_auto and _private.is_staging()
        return _alike.bind(tensor, model) if undecided and jax.config.jax_use_shardy_partitioner else tensor
    return lay_out(tensor, value.sharding) if isinstance(value.sharding, NamedSharding) else tensor


_alike = Primitive("alike")
"""Has the compiler lay its first operand out like the second. Derivatives and `jax.vmap` leave that open."""
_groups = itertools.count(1 << 30)
"""Far from the numbers that JAX gives its own groups."""


def _lower_alike(context: Any, tensor: Any, model: Any) -> list[Any]:
    group = next(_groups)
    for member in model, tensor:
        sdy.sharding_group(member, group)
    return [tensor]


_alike.def_impl(lambda tensor, model: tensor)
_alike.def_abstract_eval(lambda tensor, model: tensor)
ad.defjvp(_alike, lambda tangent, tensor, model: tangent, None)
batching.primitive_batchers[_alike] = lambda operands, dims: (operands[0], dims[0])
mlir.register_lowering(_alike, _lower_alike, cacheable=False)
