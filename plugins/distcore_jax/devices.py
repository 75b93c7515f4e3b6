"""Copies and XLA's collective among the devices of one process."""

import functools
from collections.abc import Callable, Sequence

import jax
from jax.core import Tracer
from jax.sharding import NamedSharding, PartitionSpec

from distcore.backend import LocalDevices
from distcore_jax.collectives import AxisEngine, line_mesh

_LOCAL = "local"


class JaxDevices(LocalDevices):
    def __init__(self, natives: Sequence[jax.Device]) -> None:
        try:
            host = jax.local_devices(backend="cpu")[0]
        except RuntimeError:  # The program has started JAX itself, with JAX_PLATFORMS naming no CPU.
            host = natives[0]
        super().__init__(natives, host)

    def of(self, tensor: jax.Array) -> jax.Device | None:
        # Moving an array commits it, after which it no longer combines with global ones.
        if isinstance(tensor, Tracer) or not (tensor.committed or self.natives[0] != self.cpu):
            return None
        return next(iter(tensor.devices()))

    def move(self, tensor: jax.Array, device: jax.Device | None) -> jax.Array:
        return tensor if device is None or tensor.devices() == {device} else jax.device_put(tensor, device)

    def scope(self, device: jax.Device | None) -> jax.default_device:
        return jax.default_device(device)

    def all_reduce(
        self, tensors: Sequence[jax.Array], devices: Sequence[jax.Device], op: str
    ) -> list[jax.Array]:
        sharding, program = _collective(tuple(devices), op)
        rows = [jax.device_put(tensor[None], device) for tensor, device in zip(tensors, devices, strict=True)]
        joined = jax.make_array_from_single_device_arrays((len(rows), *tensors[0].shape), sharding, rows)
        results = {shard.device: shard.data for shard in program(joined).addressable_shards}
        return [results[device] for device in devices]


@functools.cache
def _collective(devices: tuple[jax.Device, ...], op: str) -> tuple[NamedSharding, Callable[..., jax.Array]]:
    mesh, rows = line_mesh(devices, _LOCAL), PartitionSpec(_LOCAL)

    def body(row: jax.Array) -> jax.Array:
        return AxisEngine(_LOCAL).all_reduce(row[0], op)

    mapped = jax.shard_map(body, mesh=mesh, in_specs=rows, out_specs=PartitionSpec(), check_vma=False)
    return NamedSharding(mesh, rows), jax.jit(mapped)
