"""`ShardingSpec`: sharded tensors as DTensors."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from tensorflow.experimental import dtensor

from distcore import ArgumentError
from distcore.backend import Body, Network, Program, Sharding, Storage, Tiling
from distcore.sharding import Mesh, ShardingSpec, Tiled
from distcore.tensors import Tensor
from distcore_keras import storage
from distcore_tensorflow import _private
from distcore_tensorflow.models.sharded_parameter import ShardedStorage, is_sharded
from distcore_tensorflow.sharded.layouts import layout_of, outside_graphs
from distcore_tensorflow.sharded.placing import Placer
from distcore_tensorflow.tensors import VARIABLES, dense
from distcore_tensorflow.variables import VariableStorage, make_variable


class TensorFlowTiled(Tiled):
    """A `Tiled` that `tf.nest`, and so `tf.function` and tapes, see as a container of its storage."""

    def __tf_flatten__(self) -> tuple[tuple[Tiling, str | None], tuple[Tensor, ...]]:
        return (self.tiling, self._dtype), () if self.storage is None else (self.storage,)

    @classmethod
    def __tf_unflatten__(cls, metadata: tuple[Tiling, str | None], components: Sequence[Tensor]) -> Self:
        return cls(components[0] if components else None, *metadata)

    __tf_tracing_type__ = _private.container_type


class TensorFlowSharding(Sharding):
    tiled = TensorFlowTiled

    def __init__(self, network: Network, placer: Placer) -> None:
        super().__init__(network)
        self._placer = placer

    def make_mesh(self, mesh: Mesh) -> dtensor.Mesh:
        return self._placer.grid(mesh).native

    def to_native(self, spec: ShardingSpec, ndim: int) -> dtensor.Layout:
        return self._placer.grid(spec.mesh).layout(spec, ndim)

    def from_native(self, native: Any) -> Mesh | ShardingSpec:
        if isinstance(native, dtensor.Layout):
            return self._placer.spec_of(native)
        if isinstance(native, dtensor.Mesh):
            return self._placer.grid_of(native).mesh
        raise ArgumentError(f"TensorFlow uses dtensor.Mesh and dtensor.Layout, not {type(native).__name__}.")

    def holds(self, spec: ShardingSpec, shape: tuple[int, ...]) -> bool:
        return all(len(spec.axes_of(d)) <= 1 and size % spec.parts(d) == 0 for d, size in enumerate(shape))

    def as_stored(self, value: Any) -> Any:
        return storage(value).as_stored() if is_sharded(value) else value

    def describe(self, tensor: Tensor) -> tuple[Tensor, ShardingSpec] | None:
        if not self.ops.is_global(tensor) or (layout := layout_of(tensor := dense(tensor))) is None:
            return None
        return tensor, self._placer.spec_of(layout)

    def from_shards(self, shards: Sequence[Tensor | np.ndarray], spec: ShardingSpec) -> Tensor:
        with outside_graphs():
            tensors = [self.ops.from_numpy(s) if isinstance(s, np.ndarray) else dense(s) for s in shards]
            # A DTensor on one device counts as an ordinary shard.
            tensors = [dtensor.unpack(t)[0] if self.ops.is_global(t) else t for t in tensors]
        return self._placer.grid(spec.mesh).pack(
            dict(zip(self.local_ids(spec.mesh), tensors, strict=True)), spec
        )

    def shards(self, tensor: Tensor, spec: ShardingSpec) -> list[Tensor]:
        with outside_graphs():
            shards = self._placer.grid(spec.mesh).unpack(self.constrain(tensor, spec))
        return [shards[device] for device in self.local_ids(spec.mesh)]

    def constrain(self, tensor: Tensor, spec: ShardingSpec, free_dims: Sequence[int] = ()) -> Tensor:
        return self._placer.lay_out(dense(tensor), self._placer.grid(spec.mesh), spec)

    def per_device(
        self,
        body: Body,
        mesh: Mesh,
        axes: tuple[str, ...],
        in_specs: Sequence[ShardingSpec],
        out_specs: Sequence[ShardingSpec],
    ) -> Program:
        return self._placer.program(body, self._placer.grid(mesh), axes, in_specs, out_specs)

    def new_variable(self, value: Tensor, trainable: bool) -> Storage:
        return VariableStorage(make_variable(dense(value), trainable), self._placer)

    def wrap_variable(self, native: object) -> Storage | None:
        if not isinstance(native, VARIABLES):
            return None
        return (ShardedStorage if is_sharded(native) else VariableStorage)(native, self._placer)
