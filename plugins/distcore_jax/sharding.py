"""`Mesh` and `ShardingSpec` on JAX: arrays with a `NamedSharding`, on meshes whose axes are automatic."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.core import Tracer
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from distcore import ArgumentError, ShardingError
from distcore.backend import Body, Network, Program, Sharding, Storage
from distcore.sharding import Mesh, OpSharding, ShardingSpec, Tiled
from distcore.tensors import Tensor
from distcore_jax import _private, variables
from distcore_jax.guards import padded_copies, padded_storage
from distcore_jax.guards.marks import Marks
from distcore_jax.mesh import DeviceProgram, MeshRegion
from distcore_jax.models import trees
from distcore_jax.sharded import arrays

jax.tree_util.register_pytree_with_keys(Tiled, padded_storage.flatten, padded_storage.unflatten)


class JaxSharding(Sharding):
    def __init__(self, network: Network, devices: Sequence[Sequence[jax.Device]]) -> None:
        """`devices` has a list for each rank."""
        super().__init__(network)
        padded_copies.watch()
        self._by_rank = devices
        self._platform = devices[0][0].platform
        self._meshes: dict[jax.sharding.Mesh, Mesh] = {}
        self._made: Marks[ShardingSpec] = Marks(jax.Array)
        """The specs of live arrays that were made here.

        JAX forgets a mesh's name, whether it is a host mesh, and the layout of a traced value.
        """

    def make_mesh(self, mesh: Mesh) -> jax.sharding.Mesh:
        devices = np.array(self._devices(mesh.device_type))[mesh.array]
        native = jax.sharding.Mesh(devices, mesh.axis_names, (AxisType.Auto,) * len(mesh.shape))
        self._meshes.setdefault(native, mesh)
        return native

    def to_native(self, spec: ShardingSpec, ndim: int) -> NamedSharding:
        return NamedSharding(self.register(spec.mesh), PartitionSpec(*spec.with_ndim(ndim).dims))

    def from_native(self, native: Any) -> Mesh | ShardingSpec:
        if isinstance(native, jax.sharding.Mesh):
            return self._read_mesh(native)
        if not isinstance(native, jax.sharding.Sharding):
            raise ArgumentError(
                f"from_native takes a jax.sharding.Mesh or a Sharding, not a {type(native).__name__}."
            )
        return self._read_sharding(native, 0)

    def holds(self, spec: ShardingSpec, shape: tuple[int, ...]) -> bool:
        # XLA replaces an empty array by a constant, and forgets how it was split.
        return not any(spec.padding(shape)) and (0 not in shape or spec.is_replicated)

    def as_stored(self, value: Any) -> Any:
        held = value.get_raw_value() if trees.is_variable(value) else None
        return held if isinstance(held, Tiled | jax.Array) and not isinstance(held, jax.Ref) else value

    def describe(self, tensor: Tensor) -> tuple[Tensor, ShardingSpec] | None:
        if not isinstance(tensor, jax.Array):  # It is sparse.
            return None
        if (known := self._made.get(tensor)) is not None:
            return tensor, known
        value = _private.concrete_value(tensor)
        if value is None or _private.is_off_mesh(held := value.sharding):
            return None
        if isinstance(held, NamedSharding) and (held.spec.unreduced or held.spec.reduced):
            held = held.update(spec=PartitionSpec(*_entries(held.spec)))
            tensor = jax.sharding.reshard(tensor, held)
        elif held.num_devices == 1 and not (isinstance(held, NamedSharding) and held.mesh.axis_names):
            return None
        spec = self._read_sharding(held, value.ndim)
        sharding = self._sharding(spec)
        if isinstance(held, NamedSharding) and held.mesh == sharding.mesh:
            return tensor, spec
        if isinstance(tensor, Tracer) or _private.is_staging():
            return arrays.reachable(tensor, sharding), spec
        return arrays.assemble(arrays.buffers(tensor), tensor.shape, sharding), spec

    def from_shards(self, shards: Sequence[Tensor | np.ndarray], spec: ShardingSpec) -> Tensor:
        placed = {
            device: arrays.on_device(shard, device) if isinstance(shard, np.ndarray) else shard
            for device, shard in zip(self._local_devices(spec.mesh), shards, strict=True)
        }
        shape = tuple(size * spec.parts(dim) for dim, size in enumerate(shards[0].shape))
        return self._remember(arrays.capture(arrays.assemble(placed, shape, self._sharding(spec))), spec)

    def shards(self, tensor: Tensor, spec: ShardingSpec) -> list[Tensor]:
        with _private.eagerly():
            held = arrays.buffers(arrays.lay_out(tensor, self._sharding(spec)))
        return [held[device] for device in self._local_devices(spec.mesh)]

    def constrain(self, tensor: Tensor, spec: ShardingSpec, free_dims: Sequence[int] = ()) -> Tensor:
        sharding = self.to_native(spec, tensor.ndim)
        if free_dims and _private.concrete_value(tensor) is None:
            loose = [
                PartitionSpec.UNCONSTRAINED if d in free_dims else e for d, e in enumerate(sharding.spec)
            ]
            return jax.lax.with_sharding_constraint(tensor, sharding.update(spec=PartitionSpec(*loose)))
        return self._remember(arrays.lay_out(tensor, sharding), spec)

    def per_device(
        self,
        body: Body,
        mesh: Mesh,
        axes: tuple[str, ...],
        in_specs: Sequence[ShardingSpec],
        out_specs: Sequence[ShardingSpec],
    ) -> Program:
        native = self.register(mesh)
        inputs, outputs = ([self._sharding(spec) for spec in specs] for specs in (in_specs, out_specs))
        region = MeshRegion(self.network, mesh, native, axes)
        program = DeviceProgram(body, region, native, axes, inputs, outputs)
        if len(axes) < len(mesh.axis_names):
            return program
        return lambda tensors: [
            [self._remember(result, spec) for result in group]
            for group, spec in zip(program(tensors), out_specs, strict=True)
        ]

    def new_variable(self, value: Tensor, trainable: bool) -> Storage:
        return variables.RefStorage.holding(value)

    def wrap_variable(self, native: object) -> Storage | None:
        return variables.wrap(native)

    def _remember(self, tensor: jax.Array, spec: ShardingSpec) -> jax.Array:
        if self._made.get(tensor) is None:
            self._made.put(tensor, spec)
        return tensor

    def _sharding(self, spec: ShardingSpec) -> NamedSharding:
        return self.to_native(spec, len(spec.dims))

    def _devices(self, platform: str | None) -> list[jax.Device]:
        """Return the job's devices by id, or those that stand for them on another platform."""
        if platform in (None, self._platform):
            return [device for own in self._by_rank for device in own]
        count = len(self._by_rank[0])
        try:
            ranks = [jax.local_devices(own[0].process_index, platform) for own in self._by_rank]
        except RuntimeError as error:
            raise ShardingError(f"The mesh needs {platform} devices, but JAX says: {error}") from error
        if (found := min(map(len, ranks))) < count:
            raise ShardingError(
                f"The mesh needs {count} {platform} devices per process, but JAX has started with {found}."
            )
        return [device for own in ranks for device in own[:count]]

    def _local_devices(self, mesh: Mesh) -> list[jax.Device]:
        devices = self._devices(mesh.device_type)
        return [devices[i] for i in self.local_ids(mesh)]

    def _read_mesh(self, native: jax.sharding.Mesh) -> Mesh:
        return self._meshes.get(native) or self._mesh_of(dict(native.shape), list(native.devices.flat))

    def _mesh_of(self, axes: dict[str, int], devices: Sequence[jax.Device]) -> Mesh:
        platform = None if devices[0].platform == self._platform else devices[0].platform
        ids = {device: i for i, device in enumerate(self._devices(platform))}
        if foreign := [device for device in devices if device not in ids]:
            raise ShardingError(
                f"{foreign[0]} is not among the job's {len(ids)} devices. Raise devices_per_process."
            )
        return Mesh(axes, [ids[device] for device in devices], device_type=platform)

    def _read_sharding(self, sharding: jax.sharding.Sharding, ndim: int) -> ShardingSpec:
        if isinstance(sharding, NamedSharding):
            spec = sharding.spec
            concrete = isinstance(sharding.mesh, jax.sharding.Mesh)
            if not concrete or spec.unreduced or PartitionSpec.UNCONSTRAINED in _entries(spec):
                raise ShardingError(
                    f"No spec describes {sharding}. It needs a mesh of devices, and no dimension that is "
                    "unconstrained or axis that is unreduced."
                )
            return ShardingSpec(self._read_mesh(sharding.mesh), _entries(spec))
        devices = _private.device_order(sharding)
        tiles = OpSharding.from_proto(_private.op_sharding(sharding, ndim)).to_spec()
        if tiles is None:
            return ShardingSpec.replicated(self._mesh_of({"data": len(devices)}, devices))
        mesh = self._mesh_of(dict(tiles.mesh.axes), [devices[i] for i in tiles.mesh.device_ids])
        return ShardingSpec(mesh, tiles.dims)


def _entries(spec: PartitionSpec) -> tuple[Any, ...]:
    """Return the axes of each dimension. Later releases than JAX 0.10.0 cannot iterate over every spec."""
    return tuple(getattr(spec, "partitions", spec))
