"""`Mesh` on JAX: per-device code, as `jax.shard_map` over some or all axes of a mesh."""

import contextlib
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.core import Tracer
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from distcore import ShardingError
from distcore.backend import Body, Region
from distcore_jax import _private
from distcore_jax.sharded import arrays
from distcore_jax.sharded.linear import linear
from distcore_jax.sharded.region import unsafe_dtypes
from distcore_jax.transport.failures import reporting
from distcore_jax.transport.greeting import without_gloo_greeting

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
    unsafe = unsafe_dtypes(mesh, axes)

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
