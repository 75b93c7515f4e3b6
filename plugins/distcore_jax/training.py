"""Data-parallel training on global arrays: parameters replicated, batches split by rows."""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from distcore.allreduce import Reduction
from distcore.allreduce.algorithm import Auto, Native
from distcore.allreduce.reduction import batches
from distcore.backend import Lane, Network, Training
from distcore.errors import ArgumentError, UnsupportedError
from distcore.runtime.operands import host_array
from distcore.tensors import Tensor
from distcore.tensors.dtypes import ITEM_SIZES
from distcore_jax import _private, arrays, models
from distcore_jax.collectives import line_mesh
from distcore_jax.gradients import DATA, ShardedGradients
from distcore_jax.rows import Inseparable
from distcore_jax.tensors import JaxOps, own_copy


class JaxTraining(Training):
    def __init__(self, network: Network, ops: JaxOps, devices: Sequence[jax.Device]) -> None:
        super().__init__(network)
        self._mesh = line_mesh(devices, DATA)
        # The kernel joins processes, so it can stand in for the data axis only if each has one device.
        one_each = len(devices) == network.world_size
        shared = network.world(Lane.BACKGROUND).shared if one_each else None
        self._sharded = ShardedGradients(ops, self._mesh, shared) if len(devices) > 1 else None
        self._batch_rows: set[int] = set()
        self._latest = Reduction("mean")
        self._reductions: dict[Any, Reduction] = {}

    @property
    def batch_shards(self) -> int:
        return int(self._mesh.size)

    def distribute(self, model: Any, optimizer: Any, reduction: Reduction) -> tuple[Any, Any]:
        models.check_model(model)
        model, optimizer = models.replace_leaves((model, optimizer), self._replicate)
        self._latest = self._reductions[_signature(models.parameters(model))] = reduction
        return model, optimizer

    def shard_rows(self, rows: Tensor | np.ndarray) -> Tensor:
        sharding = NamedSharding(self._mesh, PartitionSpec(DATA) if rows.ndim else PartitionSpec())
        self._batch_rows.update(rows.shape[:1])
        if self.ops.is_traced(rows):
            return jax.lax.with_sharding_constraint(rows, sharding)
        return _place(rows, sharding, "shard_batch")

    def sum_over_batch(self, partial: Tensor) -> Tensor:
        if self.network.world_size == 1 or _is_global(partial):
            return partial
        if _private.concrete_value(partial) is None:
            # A value that comes from two meshes names neither, but a program with one global input is global.
            kinds = (getattr(kind, "sharding", None) for kind in _private.program_inputs())
            if any(sharding is not None and sharding.mesh.size > 1 for sharding in kinds):
                return partial
            raise UnsupportedError(
                "mean: under jax.jit the values must come from global arrays. Pass the batch through "
                "rt.shard_batch, or call rt.mean outside jax.jit."
            )
        return super().sum_over_batch(partial)

    def value_and_grad(self, loss_fn: Callable[..., Any], has_aux: bool) -> Callable[..., Any]:
        @functools.wraps(loss_fn)
        def evaluate(model: Any, /, *args: Any, **kwargs: Any) -> Any:
            objective = models.Objective(loss_fn, has_aux, model, args, kwargs)
            (loss, (aux, changes)), gradients = self._differentiate(objective)
            objective.commit(changes)
            gradients = jax.tree.map(arrays.lay_out_like, gradients, objective.params)
            return ((loss, aux) if has_aux else loss), gradients

        return evaluate

    def _differentiate(self, objective: models.Objective) -> Any:
        # Traced parameters have no identity, so a model is recognised by its shapes.
        reduction = self._reductions.get(_signature(objective.params), self._latest)
        inputs = objective.params, objective.arguments, objective.state
        plain = jax.value_and_grad(objective, has_aux=True)
        if self._sharded is None:
            return plain(*inputs)
        if not any(_is_global(leaf) for leaf in jax.tree.leaves(inputs) if self.ops.is_tensor(leaf)):
            return self._average_processes(plain(*inputs), reduction)
        self._warn_of_local_batch(objective.arguments)
        try:
            if not (_private.is_eager() or _private.is_staging()):
                raise Inseparable("it runs under a transformation other than jax.jit")
            if not all(map(self._is_data_parallel, jax.tree.leaves(inputs))):
                raise Inseparable("it takes arrays on a mesh of their own")
            return self._sharded(objective, self._find_rows(objective.arguments), reduction)
        except Inseparable as reason:
            if reduction.compression or not isinstance(reduction.algorithm, Auto | Native):
                warnings.warn(
                    "value_and_grad leaves the reduction to XLA, without the algorithm and compression given "
                    f"to distribute. The loss function cannot run shard by shard: {reason}.",
                    stacklevel=3,
                )
        return plain(*inputs)

    def _warn_of_local_batch(self, arguments: list[Any]) -> None:
        """A program that never shards a batch probably feeds each rank its own, as PyTorch allows."""
        if self._batch_rows or self.network.world_size == 1 or not any(each.ndim for each in arguments):
            return
        if not any(_is_global(each) for each in arguments if self.ops.is_tensor(each)):
            warnings.warn(
                "value_and_grad got no global batch, so it reduces nothing: ranks with different arrays "
                "drift apart. Pass the whole batch through rt.shard_batch.",
                stacklevel=4,
            )

    def _is_data_parallel(self, leaf: Any) -> bool:
        if not self.ops.is_tensor(leaf) or not _is_global(leaf):
            return True
        if (value := _private.concrete_value(leaf)) is None:
            return bool(jax.typeof(leaf).sharding.mesh.shape_tuple == self._mesh.shape_tuple)
        return _private.device_order(value.sharding) == tuple(self._mesh.devices.flat)

    def _find_rows(self, arguments: list[Any]) -> int:
        for argument in arguments:
            if argument.ndim and argument.shape[0] in self._batch_rows:
                return int(argument.shape[0])
        raise Inseparable("none of its arguments comes from shard_batch")

    def _average_processes(self, result: Any, reduction: Reduction) -> Any:
        """Finish a call in which nothing is global, so that each process has worked on its own batch."""
        (loss, extra), gradients = result
        peers = self.network.world()
        if peers.size == 1 or _is_global(loss):
            return result
        if _private.is_staging():
            raise UnsupportedError(
                "value_and_grad: under jax.jit the batch must be global. Pass it through rt.shard_batch."
            )
        leaves, structure = jax.tree.flatten(gradients)
        (loss,) = Reduction("mean", reduction.algorithm)(peers, [self.ops.operand(loss)])
        return (loss, extra), structure.unflatten(reduction(peers, leaves))

    def _replicate(self, leaves: list[Any]) -> list[Any]:
        """Give arrays and numbers rank 0's values, and make the arrays global."""
        sent = {
            i: self._local_value(leaf)
            for i, leaf in enumerate(leaves)
            if models.is_array(leaf) or isinstance(leaf, int | float)
        }
        peers, places, tensors = self.network.world(), list(sent), list(sent.values())
        with self.ops.exact():
            for batch in batches(self.ops, tensors):
                together = [tensors[i] for i in batch]
                received = peers.fastest(together).broadcast(together, 0)
                sent.update(zip([places[i] for i in batch], received, strict=True))
        return [self._restore(leaf, sent[i]) if i in sent else leaf for i, leaf in enumerate(leaves)]

    def _local_value(self, leaf: Any) -> jax.Array:
        """Return a leaf as a process-local array of a dtype that collectives move."""
        if not self.ops.is_tensor(leaf):
            return self.ops.from_numpy(host_array(leaf, "distribute: a value in the model"))
        leaf = self.ops.operand(jax.random.key_data(leaf) if _is_key(leaf) else leaf)
        if not leaf.is_fully_replicated:
            raise ArgumentError(
                f"distribute: an array of shape {leaf.shape} is split between devices. Pass whole arrays."
            )
        local = jax.device_put(leaf.addressable_data(0), self._mesh.local_devices[0])
        return local if local.dtype.name in ITEM_SIZES else local.ravel().view(np.uint8)

    def _restore(self, leaf: Any, received: jax.Array) -> Any:
        """Undo `_local_value`, making an array global."""
        if not models.is_array(leaf):
            return type(leaf)(np.asarray(received).item())
        if not _is_key(leaf) and leaf.dtype.name not in ITEM_SIZES:
            received = received.view(leaf.dtype).reshape(leaf.shape)
        placed = _place(received, NamedSharding(self._mesh, PartitionSpec()), "distribute")
        return jax.random.wrap_key_data(placed, impl=jax.random.key_impl(leaf)) if _is_key(leaf) else placed


def _is_key(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _is_global(tensor: jax.Array) -> bool:
    """Whether a value, traced or not, lies on several devices. Its type names the mesh, if not the layout."""
    value = _private.concrete_value(tensor)
    return bool((jax.typeof(tensor).sharding.mesh.size if value is None else value.sharding.num_devices) > 1)


def _signature(params: Any) -> tuple[Any, ...]:
    return tuple(getattr(leaf, "shape", ()) for leaf in jax.tree.leaves(params))


def _place(whole: Any, sharding: NamedSharding, caller: str) -> jax.Array:
    """Make a global array of a value that every process has, copying only the parts that this one holds."""
    dtype = whole.dtype if _is_key(whole) else jax.dtypes.canonicalize_dtype(whole.dtype)
    if dtype != whole.dtype:
        whole = np.asarray(whole)
        if dtype.kind in "iu" and whole.size:
            low, high, limits = int(whole.min()), int(whole.max()), np.iinfo(dtype)
            if low < limits.min or high > limits.max:
                raise ArgumentError(
                    f"{caller}: {whole.dtype} values from {low} to {high} do not fit {dtype}, to which JAX "
                    "narrows them. Set JAX_ENABLE_X64=1, or use smaller values."
                )
    shards = []
    for device, index in sharding.addressable_devices_indices_map(whole.shape).items():
        part = whole[index] if isinstance(whole, jax.Array) else own_copy(whole[index], dtype)
        shards.append(jax.device_put(part, device))
    return jax.make_array_from_single_device_arrays(whole.shape, sharding, shards)
