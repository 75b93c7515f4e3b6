"""Giving all ranks the values of rank 0, and making global arrays of values that all ranks have."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

from distcore import ArgumentError
from distcore.backend import Network
from distcore.tensors import ITEM_SIZES
from distcore_jax.models.structure import is_array
from distcore_jax.tensors import own_copy


def is_key(leaf: Any) -> bool:
    """Whether this is an array of random keys, or describes one."""
    return hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def from_rank_0(network: Network, device: jax.Device, leaves: list[Any]) -> list[Any]:
    """Return rank 0's arrays, on a device of this process, and its numbers. Other leaves stay."""
    sent = {
        i: _local_value(network, device, leaf)
        for i, leaf in enumerate(leaves)
        if is_array(leaf) or isinstance(leaf, int | float)
    }
    with network.ops.exact():
        sent = dict(zip(sent, network.world().from_first(list(sent.values())), strict=True))
    return [_restore(leaf, sent[i]) if i in sent else leaf for i, leaf in enumerate(leaves)]


def on_host_if_free(array: Any) -> Any:
    """Return a CPU array as NumPy's, which slices and pads without compiling a program for each shape."""
    is_local = isinstance(array, jax.Array) and not is_key(array) and array.sharding.num_devices == 1
    return np.asarray(array) if is_local and next(iter(array.devices())).platform == "cpu" else array


def fingerprint(array: Any, sample: Callable[[jax.Array], jax.Array]) -> Any:
    """See `Training.fingerprint`."""
    with jax.ensure_compile_time_eval():
        array = jax.random.key_data(array) if is_key(array) else array
        if not isinstance(array, jax.Array):
            return [fingerprint(part, sample) for part in jax.tree.leaves(array)]
        if isinstance(on_host := on_host_if_free(array), np.ndarray):
            return on_host
        return np.asarray(sample(array)), np.asarray(sum_of_bits(array))


@jax.jit
def sum_of_bits(array: jax.Array) -> jax.Array:
    """Return a sum over all of an array's memory, which is exact in any order."""
    return array.ravel().view(np.uint8).sum(dtype=np.uint32)


def place(whole: Any, sharding: NamedSharding, caller: str) -> jax.Array:
    """Make a global array of a value that every process has, copying only the parts that this one holds."""
    if is_key(whole):
        data = place(jax.random.key_data(whole), sharding, caller)
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(whole))
    indices = sharding.addressable_devices_indices_map(whole.shape)
    return place_parts(whole, indices, whole.shape, sharding, caller)


def place_parts(
    source: Any, indices: Any, shape: tuple[int, ...], sharding: NamedSharding, caller: str
) -> jax.Array:
    """Make a global array in which each local device holds the part of `source` at its index."""
    dtype = jax.dtypes.canonicalize_dtype(source.dtype)
    if dtype != source.dtype:
        source = np.asarray(source)
        if dtype.kind in "iu" and source.size:
            low, high, limits = int(source.min()), int(source.max()), np.iinfo(dtype)
            if low < limits.min or high > limits.max:
                raise ArgumentError(
                    f"{caller}: {source.dtype} values from {low} to {high} do not fit {dtype}, to which JAX "
                    "narrows them. Set JAX_ENABLE_X64=1, or use smaller values."
                )
    shards = []
    for device, index in indices.items():
        part = source[index] if isinstance(source, jax.Array) else own_copy(source[index], dtype)
        shards.append(jax.device_put(part, device))
    return jax.make_array_from_single_device_arrays(shape, sharding, shards)


def _local_value(network: Network, device: jax.Device, leaf: Any) -> jax.Array:
    """Return a leaf as a process-local array of a dtype that collectives move."""
    ops = network.ops
    if not ops.is_tensor(leaf):
        return ops.from_host(leaf, "distribute: a value in the model")
    leaf = ops.operand(jax.random.key_data(leaf) if is_key(leaf) else leaf)
    if not leaf.is_fully_replicated:
        raise ArgumentError(
            f"distribute: an array of shape {leaf.shape} is split between devices. Pass whole arrays."
        )
    local = jax.device_put(leaf.addressable_data(0), device)
    return local if local.dtype.name in ITEM_SIZES else local.ravel().view(np.uint8)


def _restore(leaf: Any, received: jax.Array) -> Any:
    """Undo `_local_value`."""
    if not is_array(leaf):
        return type(leaf)(np.asarray(received).item())
    if is_key(leaf):
        return jax.random.wrap_key_data(received, impl=jax.random.key_impl(leaf))
    return received if leaf.dtype.name in ITEM_SIZES else received.view(leaf.dtype).reshape(leaf.shape)
