"""Collectives among the devices of a mesh, inside `jax.shard_map`."""

import math
from collections.abc import Sequence

import numpy as np
from jax import lax
from jax.sharding import Mesh, PartitionSpec

import distcore
from distcore.allreduce import Peers
from distcore.backend import Lane, Network, Region
from distcore.sharding import ShardingSpec
from distcore.tensors import Tensor
from distcore_jax.collectives import AxisEngine, axis_peers


class MeshRegion(Region):
    def __init__(self, network: Network, mesh: distcore.Mesh, native: Mesh, manual: tuple[str, ...]) -> None:
        self._network = network
        self._mesh = mesh
        self._native = native
        self._manual = manual

    def peers(self, axes: tuple[str, ...]) -> Peers:
        engine, unsafe = _MeshEngine(self._native, axes), unsafe_dtypes(self._native, self._manual)
        engine.dtypes = tuple(name for name in engine.dtypes if name not in unsafe)
        processes = (
            self._network.along(self._mesh, axes, Lane.BACKGROUND) if self.shares_memory(axes) else None
        )
        return axis_peers(self._network.ops, engine, self._mesh.axis_size(axes), processes)

    def constrain(self, tensor: Tensor, spec: ShardingSpec) -> Tensor:
        return lax.with_sharding_constraint(tensor, PartitionSpec(*spec.dims))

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


def unsafe_dtypes(mesh: Mesh, manual: tuple[str, ...]) -> tuple[str, ...]:
    """Return what XLA aborts on when it sums over manual axes, as it also does for an input's gradient."""
    partly_manual_on_cpu = len(manual) < len(mesh.axis_names) and mesh.devices.flat[0].platform == "cpu"
    return ("bfloat16",) if partly_manual_on_cpu else ()
