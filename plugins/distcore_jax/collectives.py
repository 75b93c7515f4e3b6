"""`AllReduceAlgorithm` on JAX: XLA's collectives, along an axis in traced code or eagerly between ranks."""

import contextlib
import copy
import functools
import math
import os
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import attrs
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from distcore.allreduce import Engine, Peers
from distcore.backend import Partition, require_owner_thread
from distcore.tensors import ITEM_SIZES, Tensor, TensorOps
from distcore_jax.cluster import TIMEOUT_OPTION
from distcore_jax.tensors import refuse_under_jit, return_to
from distcore_jax.transport.failures import reporting, settle
from distcore_jax.transport.ordering import Axis, KernelGroup

_MEMBERS = "members"
_DTYPES = tuple(name for name in ITEM_SIZES if name != "bool")


def line_mesh(devices: Sequence[jax.Device], axis: str) -> Mesh:
    """Return a mesh with one axis, over which the compiler chooses layouts."""
    return Mesh(np.array(devices), (axis,), axis_types=(AxisType.Auto,))


class AxisEngine(Engine):
    """The devices along a named axis, inside `jax.shard_map`."""

    dtypes = _DTYPES

    def __init__(self, axis: Axis, groups: Partition | None = None) -> None:
        """With `groups` of equal size that cover the axis, the collectives run within each."""
        self.axis = axis
        self._groups = groups

    def index(self) -> jax.Array:
        """Return this device's place among the members."""
        index = lax.axis_index(self.axis)
        if self._groups is None:
            return index
        return jnp.asarray(np.argsort(np.ravel(self._groups)) % len(self._groups[0]), jnp.int32)[index]

    def within(self, groups: Partition) -> "AxisEngine":
        """Return the engine of smaller groups, given by places along the axis."""
        engine = copy.copy(self)
        engine._groups = groups
        return engine

    def all_reduce(self, tensor: Tensor, op: str, *, overwrite: bool = False) -> Tensor:
        reduce = {"sum": lax.psum, "min": lax.pmin, "max": lax.pmax}[op]
        return reduce(tensor, self.axis, axis_index_groups=self._groups)

    def broadcast(self, tensor: Tensor, root: int, *, overwrite: bool = False) -> Tensor:
        # A sum of integers keeps every bit. One of floats would lose -0.0 and subnormals.
        bits = lax.bitcast_convert_type(tensor, jnp.dtype(f"uint{8 * tensor.dtype.itemsize}"))
        sent = jnp.where(self.index() == root, bits, jnp.zeros_like(bits))
        return lax.bitcast_convert_type(self.all_reduce(sent, "sum"), tensor.dtype)

    def all_gather(self, tensor: Tensor) -> Tensor:
        return lax.all_gather(tensor, self.axis, axis_index_groups=self._groups)

    def reduce_scatter(self, stacked: Tensor, op: str) -> Tensor:
        def composed(stacked: Tensor) -> Tensor:
            if self._groups is not None:  # Under `jax.vmap`, an all-to-all cannot have groups.
                return self.all_reduce(stacked, op)[self.index()]
            parts = self.all_to_all(stacked)
            return parts.sum(0, dtype=parts.dtype) if op == "sum" else getattr(parts, op)(0)

        if op != "sum":
            return composed(stacked)
        # Gloo's own may overwrite what it is still sending, and so now and then gives wrong sums.
        own = functools.partial(lax.psum_scatter, axis_name=self.axis, axis_index_groups=self._groups)
        return lax.platform_dependent(stacked, cpu=composed, default=own)

    def all_to_all(self, stacked: Tensor) -> Tensor:
        return lax.all_to_all(stacked, self.axis, 0, 0, axis_index_groups=self._groups, tiled=True)

    def permute(self, tensor: Tensor, pairs: Sequence[tuple[int, int]]) -> Tensor:
        if self._groups is not None:
            pairs = [(group[source], group[target]) for group in self._groups for source, target in pairs]
        return self._send(tensor, pairs)

    def _send(self, tensor: Tensor, pairs: Sequence[tuple[int, int]]) -> Tensor:
        return lax.ppermute(tensor, self.axis, pairs)

    def barrier(self) -> None:
        """A compiled program is ordered by its data alone, so there is nothing to wait for."""


def axis_peers(ops: TensorOps, engine: AxisEngine, size: int, processes: Peers | None = None) -> Peers:
    """Return the devices of an engine. If each is one of these `processes`, the kernel can join them too."""

    def peers_of(engine: AxisEngine, size: int, processes: Peers | None) -> Peers:
        native, shared = engine.as_group(ops, size), None if processes is None else processes.shared
        return Peers.over(
            ops, size, engine.index(), native, shared=shared and KernelGroup(shared, native, engine.axis)
        )

    def split(groups: Partition) -> Peers:
        return peers_of(engine.within(groups), len(groups[0]), processes and processes.within(groups))

    peers = attrs.evolve(peers_of(engine, size, processes), split=split)
    if processes is None:
        return peers
    # Unequal hosts cannot all run one program with the kernel in it.
    partly = processes.partly_shared and len(set(map(len, processes.topology.by_host))) == 1
    return attrs.evolve(peers, partly_shared=partly)


class ProcessEngine(Engine):
    """One device of each of some processes. Every call runs a small compiled program and waits for it."""

    dtypes = _DTYPES

    def __init__(self, devices: Sequence[jax.Device], timeout: float) -> None:
        self._devices = tuple(devices)
        self._sharding = NamedSharding(line_mesh(devices, _MEMBERS), PartitionSpec(_MEMBERS))
        (self._device,) = self._sharding.addressable_devices
        self._timeout = math.ceil(timeout)

    def all_reduce(self, tensor: Tensor, op: str, *, overwrite: bool = False) -> Tensor:
        return self._run("all_reduce", tensor, op)

    def broadcast(self, tensor: Tensor, root: int, *, overwrite: bool = False) -> Tensor:
        return self._run("broadcast", tensor, root)

    def all_gather(self, tensor: Tensor) -> Tensor:
        return self._run("all_gather", tensor)

    def reduce_scatter(self, stacked: Tensor, op: str) -> Tensor:
        return self._run("reduce_scatter", stacked, op)

    def all_to_all(self, stacked: Tensor) -> Tensor:
        return self._run("all_to_all", stacked)

    def permute(self, tensor: Tensor, pairs: Sequence[tuple[int, int]]) -> Tensor:
        return self._run("permute", tensor, tuple(map(tuple, pairs)))

    def barrier(self) -> None:
        refuse_under_jit()
        self.all_reduce(jax.device_put(np.zeros(1, np.int32), self._device), "sum")

    def _run(self, collective: str, tensor: Tensor, *settings: Any) -> Tensor:
        # Another thread's programs would interleave with the owner thread's, differently on each rank.
        require_owner_thread("JAX's engine", "Other threads can use collectives that shared memory carries.")
        connect(self._devices)
        (source,) = tensor.devices()
        program = _program(self._sharding, self._timeout, collective, settings)
        # The members' tensors lie end to end in a global array, which costs no copy but needs a dimension.
        dimensions = tensor.ndim - (collective == "reduce_scatter")
        with jax.enable_x64(True), reporting(collective):
            mine = tensor if dimensions else tensor[..., None]
            mine = mine if source == self._device else jax.device_put(mine, self._device)
            shape = (len(self._devices) * mine.shape[0], *mine.shape[1:])
            joined = jax.make_array_from_single_device_arrays(shape, self._sharding, [mine])
            result = settle(program(joined).addressable_data(0))
            result = result if dimensions else result[..., 0]
            return return_to(result, tensor)


@functools.cache
def connect(devices: tuple[jax.Device, ...]) -> None:
    """Open the connections among some devices. Their processes all call this."""
    sharding = NamedSharding(line_mesh(devices, _MEMBERS), PartitionSpec(_MEMBERS))
    with without_gloo_greeting(), reporting("connecting"):
        zeros = jax.make_array_from_callback((len(devices),), sharding, lambda _: np.zeros(1, np.int32))
        jax.jit(jnp.sum)(zeros).block_until_ready()


@functools.cache
def _program(
    sharding: NamedSharding, timeout: int, collective: str, settings: tuple[Any, ...]
) -> Callable[[jax.Array], jax.Array]:
    def body(tensor: jax.Array) -> jax.Array:
        return getattr(AxisEngine(_MEMBERS), collective)(tensor, *settings)

    spec = sharding.spec
    mapped = jax.shard_map(body, mesh=sharding.mesh, in_specs=spec, out_specs=spec, check_vma=False)
    return jax.jit(mapped, compiler_options={TIMEOUT_OPTION: timeout})


@contextlib.contextmanager
def without_gloo_greeting() -> Iterator[None]:
    """Hold standard output back, and pass on all but the lines that gloo prints for each new group."""
    sys.stdout.flush()
    with tempfile.TemporaryFile() as held, open(os.dup(1), "wb") as output:
        os.dup2(held.fileno(), 1)
        try:
            yield
        finally:
            os.dup2(output.fileno(), 1)
            held.seek(0)
            output.writelines(line for line in held if line.strip() and b"peer ranks" not in line)
