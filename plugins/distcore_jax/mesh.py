"""`Mesh` on JAX: per-device code, as `jax.shard_map` over some or all axes of a mesh."""

import contextlib
import math
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import Tracer
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import distcore
from distcore import ShardingError
from distcore.allreduce import Peers
from distcore.backend import Body, Flow, Lane, Network, Region
from distcore.sharding import ShardingSpec
from distcore.tensors import Tensor
from distcore_jax import _private
from distcore_jax.collectives import AxisEngine, axis_peers, without_gloo_greeting
from distcore_jax.sharded import arrays, dataflow
from distcore_jax.sharded.linear import linear
from distcore_jax.transport.failures import reporting

_id = operator.attrgetter("id")


class DeviceProgram:
    """Compiled per-device code. An output for another mesh has a row per device, which that mesh unstacks."""

    def __init__(
        self,
        body: Body,
        region: Region,
        mesh: Mesh,
        axes: tuple[str, ...],
        inputs: Sequence[NamedSharding],
        outputs: Sequence[NamedSharding],
    ) -> None:
        self._mesh = mesh
        self._inputs = inputs
        self._outputs = outputs
        self._first_call = True

        def per_device(*shards: jax.Array) -> list[list[jax.Array]]:
            groups = zip(body(region, list(shards)), outputs, strict=True)
            return [[shard if to.mesh == mesh else shard[None] for shard in group] for group, to in groups]

        made = [to if to.mesh == mesh else _rows(mesh) for to in outputs]
        self._run = _compile(per_device, mesh, axes, inputs, made)
        self._unstack = {
            to: _compile(lambda row: [row[0]], to.mesh, to.mesh.axis_names, [_rows(to.mesh)], [to])
            for to in outputs
            if to.mesh != mesh
        }

    def __call__(self, tensors: Sequence[jax.Array]) -> list[list[jax.Array]]:
        tensors = [arrays.reachable(*pair) for pair in zip(tensors, self._inputs, strict=True)]
        if self._mesh.is_multi_process and _private.is_eager():
            quiet = without_gloo_greeting() if self._first_call else contextlib.nullcontext()
            if self._first_call:  # What tracing raises is no failure to communicate.
                self._run.trace(*tensors)
            with quiet, reporting("A sharded operation"):
                groups = jax.block_until_ready(self._run(*tensors))
            self._first_call = False
        else:
            groups = self._run(*tensors)
        return [
            group if to.mesh == self._mesh else [self._hand_over(rows, to) for rows in group]
            for group, to in zip(groups, self._outputs, strict=True)
        ]

    def _hand_over(self, rows: jax.Array, to: NamedSharding) -> jax.Array:
        if _private.device_order(to) != tuple(self._mesh.devices.flat):
            rows = linear(lambda r: _reorder(r, to.mesh), lambda r: _reorder(r, self._mesh), rows)
        return self._unstack[to](rows)[0]


def _reorder(rows: jax.Array, mesh: Mesh) -> jax.Array:
    """Make an array on another mesh in which each device keeps its row."""
    if isinstance(rows, Tracer):
        raise ShardingError(
            "JAX compiles a program for one order of devices, so under jax.jit or jax.vmap a tensor cannot "
            "move to a mesh that lists its devices in another order. Reshard it outside."
        )
    # A host mesh has other devices than its accelerators' mesh, but in the same order of ids.
    held = arrays.buffers(arrays.lay_out(rows, _rows(rows.sharding.mesh)))
    mine = [held[device] for device in sorted(held, key=_id)]
    shards = dict(zip(sorted(mesh.local_devices, key=_id), mine, strict=True))
    return arrays.assemble(shards, rows.shape, _rows(mesh))


def _rows(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec(mesh.axis_names))


def _restore(shard: jax.Array | None, whole: jax.Array, sharding: NamedSharding) -> jax.Array:
    if shard is None:
        return jnp.zeros(sharding.shard_shape(whole.shape), whole.dtype)
    return shard.astype(whole.dtype)


def _compile(
    function: Callable[..., Any],
    mesh: Mesh,
    axes: tuple[str, ...],
    inputs: Sequence[NamedSharding],
    outputs: Sequence[NamedSharding],
) -> Any:
    unsafe = _unsafe_dtypes(mesh, axes)

    def enter(tensor: jax.Array) -> jax.Array | None:
        if not tensor.size:  # XLA fails on an empty input, so each device makes its own.
            return None
        return tensor.astype(jnp.float32) if tensor.dtype.name in unsafe else tensor

    def run(*tensors: jax.Array) -> Any:
        def per_device(*shards: jax.Array | None) -> Any:
            return function(*map(_restore, shards, tensors, inputs))

        # The caller may have set a mesh of their own, such as one with explicit axes.
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            return jax.shard_map(
                per_device,
                mesh=mesh,
                in_specs=tuple(sharding.spec for sharding in inputs),
                out_specs=[sharding.spec for sharding in outputs],
                axis_names=set(axes),
                check_vma=False,
            )(*map(enter, tensors))

    return jax.jit(run, out_shardings=list(outputs)) if len(axes) == len(mesh.axis_names) else jax.jit(run)


class MeshRegion(Region):
    """Collectives among the devices of a mesh, inside `jax.shard_map`."""

    def __init__(self, network: Network, mesh: distcore.Mesh, native: Mesh, manual: tuple[str, ...]) -> None:
        self._network = network
        self._mesh = mesh
        self._native = native
        self._manual = manual

    def peers(self, axes: tuple[str, ...]) -> Peers:
        engine, unsafe = _MeshEngine(self._native, axes), _unsafe_dtypes(self._native, self._manual)
        engine.dtypes = tuple(name for name in engine.dtypes if name not in unsafe)
        processes = (
            self._network.along(self._mesh, axes, Lane.BACKGROUND) if self.shares_memory(axes) else None
        )
        return axis_peers(self._network.ops, engine, self._mesh.axis_size(axes), processes)

    def constrain(self, tensor: Tensor, spec: ShardingSpec) -> Tensor:
        return lax.with_sharding_constraint(tensor, PartitionSpec(*spec.dims))

    def label(self, tensor: Tensor, name: str) -> Tensor:
        return dataflow.label(tensor, name)

    def dataflow(self, results: Sequence[Tensor]) -> tuple[list[Hashable], list[Flow]] | None:
        return dataflow.read(results, self._mesh.axis_names) if _private.is_staging() else None

    def shares_memory(self, axes: tuple[str, ...]) -> bool:
        """Whether the kernel can serve every group along some axes, as it must for all to run one program."""
        network, mesh = self._network, self._mesh
        return (
            len(self._manual) == len(mesh.axis_names)  # XLA cannot split a call of the kernel.
            and len(network.local_devices) == 1
            and self._native.devices.flat[0].platform == "cpu"
            and all(len({network.devices[i].host for i in group}) == 1 for group in mesh.groups(axes))
            and network.along(mesh, axes, Lane.BACKGROUND).shared is not None
        )


class _MeshEngine(AxisEngine):
    """`lax.ppermute` alone counts devices in the mesh's order of axes, whatever order it is given."""

    def __init__(self, mesh: Mesh, axes: tuple[str, ...]) -> None:
        super().__init__(axes)
        ordered = [axis for axis in mesh.axis_names if axis in axes]
        sizes = [mesh.shape[axis] for axis in ordered]
        places = np.arange(math.prod(sizes)).reshape(sizes).transpose([ordered.index(axis) for axis in axes])
        self._places = places.ravel().tolist()
        self._ordered = AxisEngine(tuple(ordered))

    def _send(self, tensor: Tensor, pairs: Sequence[tuple[int, int]]) -> Tensor:
        return self._ordered.permute(tensor, [(self._places[a], self._places[b]) for a, b in pairs])


def _unsafe_dtypes(mesh: Mesh, manual: tuple[str, ...]) -> tuple[str, ...]:
    """Return what XLA aborts on when it sums over manual axes, as it also does for an input's gradient."""
    partly_manual_on_cpu = len(manual) < len(mesh.axis_names) and mesh.devices.flat[0].platform == "cpu"
    return ("bfloat16",) if partly_manual_on_cpu else ()
