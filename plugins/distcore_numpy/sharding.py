"""`Mesh` and `ShardingSpec` on NumPy: a `ShardedArray` holds any layout, so nothing here is `Tiled`."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from distcore import ArgumentError, ShardingError
from distcore.backend import Body, Program, Sharding, Storage
from distcore.sharding import Mesh, ShardingSpec
from distcore.tensors import Tensor
from distcore_numpy.array import ShardedArray
from distcore_numpy.mesh import ThreadRegion, run_on_devices
from distcore_numpy.variables import ArrayStorage


class NumpySharding(Sharding):
    def make_mesh(self, mesh: Mesh) -> Any:
        return mesh

    def to_native(self, spec: ShardingSpec, ndim: int) -> Any:
        return spec

    def from_native(self, native: Any) -> Mesh | ShardingSpec:
        if not isinstance(native, Mesh | ShardingSpec):
            raise ArgumentError(
                f"The numpy backend uses dc.Mesh and dc.ShardingSpec, not {type(native).__name__}."
            )
        return native

    def holds(self, spec: ShardingSpec, shape: tuple[int, ...]) -> bool:
        return True

    def describe(self, tensor: Tensor) -> tuple[Tensor, ShardingSpec] | None:
        return (tensor, tensor.spec) if isinstance(tensor, ShardedArray) else None

    def from_shards(self, shards: Sequence[Tensor | np.ndarray], spec: ShardingSpec) -> Tensor:
        return ShardedArray(dict(zip(self.local_ids(spec.mesh), map(np.array, shards), strict=True)), spec)

    def shards(self, tensor: Tensor, spec: ShardingSpec) -> list[Tensor]:
        return list(self.constrain(tensor, spec).shards.values())

    def constrain(self, tensor: Tensor, spec: ShardingSpec, free_dims: Sequence[int] = ()) -> Tensor:
        if isinstance(tensor, ShardedArray) and tensor.spec == spec:
            return tensor
        return ShardedArray.split(np.asarray(tensor), spec)

    def per_device(
        self,
        body: Body,
        mesh: Mesh,
        axes: tuple[str, ...],
        in_specs: Sequence[ShardingSpec],
        out_specs: Sequence[ShardingSpec],
    ) -> Program:
        # Devices that differ only along automatic axes would do the same work, so the first does it for all.
        automatic = [axis for axis in mesh.axis_names if axis not in axes]
        worker = {device: group[0] for group in mesh.groups(automatic) for device in group}

        def program(tensors: Sequence[Tensor]) -> list[list[Tensor]]:
            inputs = [self.constrain(tensor, spec) for tensor, spec in zip(tensors, in_specs, strict=True)]

            def work(region: ThreadRegion) -> list[list[Tensor]]:
                return body(region, [tensor.shards[region.device].copy() for tensor in inputs])

            results = run_on_devices(self.ops, mesh, sorted(set(worker.values())), work)
            return [
                [
                    _agreed(
                        {device: np.array(results[first][g][i]) for device, first in worker.items()}, spec
                    )
                    for i in range(len(results[mesh.device_ids[0]][g]))
                ]
                for g, spec in enumerate(out_specs)
            ]

        return program

    def pad(self, tensor: Tensor, spec: ShardingSpec) -> Tensor:
        full = spec.shard_shape(tensor.shape)
        gaps = {i: [(0, a - b) for a, b in zip(full, s.shape, strict=True)] for i, s in tensor.shards.items()}
        return ShardedArray({i: np.pad(shard, gaps[i]) for i, shard in tensor.shards.items()}, spec)

    def unpad(self, tensor: Tensor, spec: ShardingSpec, shape: tuple[int, ...]) -> Tensor:
        shards = self.constrain(tensor, spec).shards
        return ShardedArray(
            {i: s[tuple(map(slice, spec.local_shape(shape, i)))] for i, s in shards.items()}, spec
        )

    def new_variable(self, value: Tensor, trainable: bool) -> Storage:
        return ArrayStorage(value.copy() if isinstance(value, ShardedArray) else np.array(value))

    def wrap_variable(self, native: object) -> Storage | None:
        return ArrayStorage(native) if isinstance(native, np.ndarray | ShardedArray) else None

    def is_variable(self, native: object) -> bool:
        return False


def _agreed(shards: dict[int, np.ndarray], spec: ShardingSpec) -> ShardedArray:
    """Build a result whose replicas must be equal. The core checks only the program's own functions."""
    for first, *others in spec.mesh.groups(spec.unused_axes):
        for other in others:
            if shards[first].tobytes() != shards[other].tobytes():
                raise ShardingError(
                    f"Devices {first} and {other} returned different values, but the spec {spec.dims} "
                    f"makes them replicas. Split the result over, or reduce it along, {spec.unused_axes}."
                )
    return ShardedArray(shards, spec)
