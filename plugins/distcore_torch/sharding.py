"""`ShardingSpec`: sharded tensors as DTensors.

`torch.distributed.tensor` is slow to import, so the modules that need it are imported at their first use.
"""

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch.distributed.device_mesh import DeviceMesh

from distcore import ArgumentError, ShardingError
from distcore.backend import Body, Network, Program, Sharding, Storage
from distcore.sharding import Mesh, ShardingSpec
from distcore.tensors import Tensor
from distcore_torch.mesh import Meshes
from distcore_torch.variables import TensorStorage

if TYPE_CHECKING:
    from distcore_torch.sharded.dtensors import DTensors


class TorchSharding(Sharding):
    def __init__(self, network: Network, meshes: Meshes) -> None:
        super().__init__(network)
        self._meshes = meshes

    @functools.cached_property
    def dtensors(self) -> "DTensors":
        from distcore_torch.sharded.dtensors import DTensors

        return DTensors(self, self._meshes)

    def register(self, mesh: Mesh) -> Any:
        if (count := len(self.network.local_devices)) > 1:
            raise ShardingError(
                f"PyTorch's sharded tensors need one device per process, and this job has {count}. "
                "Start a process for each device."
            )
        return super().register(mesh)

    def make_mesh(self, mesh: Mesh) -> Any:
        return self._meshes.make(mesh)

    def to_native(self, spec: ShardingSpec, ndim: int) -> Any:
        from distcore_torch.sharded.dtensors import placements_of

        return self.register(spec.mesh), placements_of(spec)

    def from_native(self, native: Any) -> Mesh | ShardingSpec:
        from distcore_torch.sharded.dtensors import spec_of

        match native:
            case DeviceMesh():
                return self._meshes.read(native)
            case [DeviceMesh() as mesh, [*placements]]:
                return spec_of(self._meshes.read(mesh), placements)
            case torch.Tensor() if described := self.describe(native):
                return described[1]
        raise ArgumentError(
            f"from_native takes a DeviceMesh, a (DeviceMesh, placements) or a DTensor, not {native!r:.200}."
        )

    def holds(self, spec: ShardingSpec, shape: tuple[int, ...]) -> bool:
        from distcore_torch.sharded.dtensors import holds

        return holds(spec, shape)

    def describe(self, tensor: Tensor) -> tuple[Tensor, ShardingSpec] | None:
        return self.dtensors.describe(tensor) if self.ops.is_global(tensor) else None

    def from_shards(self, shards: Sequence[Tensor | np.ndarray], spec: ShardingSpec) -> Tensor:
        (shard,) = shards
        if isinstance(shard, np.ndarray):
            shard = self.ops.from_numpy(shard, torch.empty(0, device=self.register(spec.mesh).device_type))
        return self.dtensors.join(self.dtensors.whole(shard) if self.ops.is_global(shard) else shard, spec)

    def shards(self, tensor: Tensor, spec: ShardingSpec) -> list[Tensor]:
        return [self.dtensors.local(tensor, spec)]

    def constrain(self, tensor: Tensor, spec: ShardingSpec, free_dims: Sequence[int] = ()) -> Tensor:
        return self.dtensors.constrain(tensor, spec)

    def per_device(
        self,
        body: Body,
        mesh: Mesh,
        axes: tuple[str, ...],
        in_specs: Sequence[ShardingSpec],
        out_specs: Sequence[ShardingSpec],
    ) -> Program:
        from distcore_torch.sharded.region import PerDevice

        return PerDevice(self.dtensors, body, mesh, axes, in_specs, out_specs)

    def pad(self, tensor: Tensor, spec: ShardingSpec) -> Tensor:
        local = self.dtensors.local(tensor, spec)
        for dim, size in enumerate(spec.shard_shape(tensor.shape)):
            local = self.ops.pad_to(local, dim, size)
        return self.dtensors.join(local, spec)

    def unpad(self, tensor: Tensor, spec: ShardingSpec, shape: tuple[int, ...]) -> Tensor:
        real = tuple(map(slice, spec.local_shape(shape, self.network.rank)))
        return self.dtensors.join(self.dtensors.local(tensor, spec)[real], spec, shape)

    def new_variable(self, value: Tensor, trainable: bool) -> Storage:
        return TensorStorage(self, torch.nn.Parameter(self.copy(value), requires_grad=trainable))

    def wrap_variable(self, native: object) -> Storage | None:
        return TensorStorage(self, native) if isinstance(native, torch.Tensor) and native.is_leaf else None

    def is_variable(self, native: object) -> bool:
        return isinstance(native, torch.nn.Parameter | torch.nn.Buffer)

    def copy(self, tensor: Tensor) -> Tensor:
        """Return a differentiable copy of an ordinary or a global tensor, in the same layout."""
        return self.dtensors.copy(tensor) if self.ops.is_global(tensor) else tensor.clone()
