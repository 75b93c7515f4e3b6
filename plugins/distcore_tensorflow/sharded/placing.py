"""Meshes in DTensor's terms, and giving any tensor a layout on one."""

import functools
from collections.abc import Callable, Sequence

import tensorflow as tf
from tensorflow.experimental import dtensor

from distcore import UnsupportedError
from distcore.backend import Body, Network, Program, Region
from distcore.sharding import DTensorMesh, Mesh, ShardingSpec
from distcore.tensors import Tensor
from distcore_tensorflow import _private
from distcore_tensorflow.cluster import job_name
from distcore_tensorflow.mesh import Grid
from distcore_tensorflow.sharded.launching import Launcher
from distcore_tensorflow.sharded.layouts import layout_of, mesh_of, noted
from distcore_tensorflow.sharded.local_code import trace_body
from distcore_tensorflow.sharded.programs import GlobalCode
from distcore_tensorflow.tensors import dense, linear_map

_KEPT_PROGRAMS = 256


class Placer:
    """Knows the meshes, distcore's and others', and moves tensors that the core has not planned for."""

    def __init__(self, network: Network, launcher: Launcher) -> None:
        self.ops = network.ops
        self.launcher = launcher
        self.on_first_mesh: Callable[[], None] = lambda: None
        self._network = network
        self._by_mesh: dict[Mesh, Grid] = {}
        self._by_native: dict[str, Grid] = {}
        self._gatherer = functools.lru_cache(_KEPT_PROGRAMS)(self._build_gatherer)

    def grid(self, mesh: Mesh) -> Grid:
        """Return the grid of a mesh: the first native one that was met for it, or else a new one."""
        if mesh not in self._by_mesh:
            local = [device.id for device in self._network.local_devices]
            # DTensor has no notion of a host mesh, so a name keeps it apart from its twin.
            named = Mesh(mesh.axes, mesh.device_ids, name=mesh.name or mesh.device_type or "")
            text = DTensorMesh.from_mesh(named, self._names(mesh.device_type), local=local)
            self._add(mesh, dtensor.Mesh.from_string(str(text)))
        return self._by_mesh[mesh]

    def grid_of(self, native: dtensor.Mesh) -> Grid:
        """Return the grid of a native mesh."""
        if (text := native.to_string()) not in self._by_native:
            own = native.device_type().lower() == self._network.devices[0].type
            kind = None if own else native.device_type().lower()
            self._add(DTensorMesh.parse(text).to_mesh(self._names(kind), device_type=kind), native)
        return self._by_native[text]

    def spec_of(self, layout: dtensor.Layout) -> ShardingSpec:
        """Return the spec of a native layout."""
        dims = [None if axis == dtensor.UNSHARDED else axis for axis in layout.sharding_specs]
        return ShardingSpec(self.grid_of(layout.mesh).mesh, dims)

    def program(
        self,
        body: Body,
        grid: Grid,
        axes: tuple[str, ...],
        in_specs: Sequence[ShardingSpec],
        out_specs: Sequence[ShardingSpec],
    ) -> Program:
        """See `Sharding.per_device`."""

        def build(*shards: tf.TensorSpec) -> tuple[GlobalCode, list[int]]:
            code, counts = trace_body(self.ops, body, grid, axes, (in_specs, out_specs), shards)
            specs = [spec for spec, count in zip(out_specs, counts, strict=True) for _ in range(count)]
            return GlobalCode(self, code, grid, axes, in_specs, specs), counts

        cached = functools.cache(build)

        def run(values: Sequence[Tensor]) -> list[list[Tensor]]:
            tensors = list(map(dense, values))
            pairs = zip(tensors, in_specs, strict=True)
            shards = [tf.TensorSpec(spec.shard_shape(tuple(t.shape)), t.dtype) for t, spec in pairs]
            # A graph's gradient may call the traced function, and DTensor cannot compile two calls of one.
            shared = tf.executing_eagerly() or _private.recording_is_stopped()
            code, counts = (cached if shared else build)(*shards)
            results = iter(code(tensors))
            return [[next(results) for _ in range(count)] for count in counts]

        return run

    def lay_out(self, tensor: Tensor, grid: Grid, spec: ShardingSpec) -> Tensor:
        """Lay any tensor out, differentiably. One with another layout may be gathered on the way."""
        layout, held = grid.layout(spec, tensor.shape.rank), layout_of(tensor)
        if held is not None and held == layout:
            return tensor
        if not tf.executing_eagerly():
            grid.anchor()
            relayout = functools.partial(grid.relayout, layout=layout)
            return linear_map(relayout, relayout, self.onto_mesh(tensor, grid, layout))
        with _private.stop_recording():
            result = grid.pack(self._shards(tensor, held, grid, spec), spec)
        if tensor.dtype.is_floating:
            _private.record_operation([result], [tensor], lambda g: [self.lay_out_like(dense(g), tensor)])
        return result

    def lay_out_like(self, tensor: Tensor, model: Tensor) -> Tensor:
        """Give a tensor the layout of another, if that is known. Eagerly, it may become ordinary."""
        if (layout := layout_of(model)) is not None:
            return self.lay_out(tensor, self.grid_of(layout.mesh), self.spec_of(layout))
        if not tf.executing_eagerly() or (held := layout_of(tensor)) is None:
            return tensor
        with _private.stop_recording():
            result = self._whole(tensor, held)
        _private.record_operation([result], [tensor], lambda g: [self.lay_out_like(dense(g), tensor)])
        return result

    def onto_mesh(self, tensor: Tensor, grid: Grid, layout: dtensor.Layout) -> Tensor:
        """Return a traced tensor in a form from which DTensor can reach a layout on this grid."""
        held, mesh = layout_of(tensor), mesh_of(tensor)
        tensor = noted(tf.compat.v1.get_default_graph().capture(tensor), held, mesh)
        if mesh is None or (held is not None and held == layout):
            return tensor
        source = self.grid_of(mesh)
        if not source.spans_job and (held is None or not held.is_fully_replicated()):
            raise UnsupportedError(
                f"In tf.function, DTensor would have to move this tensor, and it cannot on {source.mesh!r}, "
                "which leaves out a process. Do this eagerly, or use a mesh with a device of each process."
            )
        if source is grid:
            return tensor
        first, second = (self._network.devices[g.mesh.device_ids[0]].rank for g in (source, grid))
        if first != second:
            raise UnsupportedError(
                f"In tf.function, DTensor moves a tensor only between meshes that start on one process, but "
                f"{source.mesh!r} starts on rank {first} and {grid.mesh!r} on rank {second}. Reshard eagerly."
            )
        return linear_map(
            functools.partial(_copy, source, grid), functools.partial(_copy, grid, source), tensor
        )

    def _shards(
        self, tensor: Tensor, held: dtensor.Layout | None, grid: Grid, spec: ShardingSpec
    ) -> dict[int, Tensor]:
        if held is not None:
            if self.spec_of(held) == spec.with_ndim(held.rank):
                return self.grid_of(held.mesh).unpack(tensor)
            tensor = self._whole(tensor, held)
        shape = tuple(tensor.shape)
        with tf.device(grid.local_names[0]):
            return {device: tensor[spec.slices(shape, device)] for device in grid.local_ids}

    def _whole(self, tensor: Tensor, layout: dtensor.Layout) -> Tensor:
        grid = self.grid_of(layout.mesh)
        if not tensor.shape.num_elements():
            return tf.zeros(tensor.shape, tensor.dtype)
        if not layout.is_fully_replicated():
            grid = self.grid(grid.mesh)
            tensor = self._gatherer(self.spec_of(layout))([tensor])[0][0]
        return grid.unpack(tensor)[min(grid.local_ids)]

    def _build_gatherer(self, spec: ShardingSpec) -> Program:
        def body(region: Region, shards: list[Tensor]) -> list[list[Tensor]]:
            (shard,) = shards
            for dim in range(shard.shape.rank):
                if axes := spec.axes_of(dim):
                    shard = self.ops.join(region.peers(axes).native.all_gather(shard), dim)
            return [[shard]]

        mesh = spec.mesh
        return self.program(body, self.grid(mesh), mesh.axis_names, [spec], [ShardingSpec(mesh, ())])

    def _add(self, mesh: Mesh, native: dtensor.Mesh) -> None:
        if not self._by_native:
            self.on_first_mesh()
        ranks = {self._network.devices[device].rank for device in mesh.device_ids}
        grid = Grid(mesh, native, len(ranks) == self._network.world_size)
        self._by_mesh.setdefault(mesh, self._by_native.setdefault(native.to_string(), grid))

    def _names(self, kind: str | None) -> dict[int, str]:
        job = job_name(self._network.world_size)
        return {
            d.id: f"/job:{job}/replica:0/task:{d.rank}/device:{(kind or d.type).upper()}:{d.index}"
            for d in self._network.devices
        }


def _copy(source: Grid, target: Grid, tensor: Tensor) -> Tensor:
    """DTensor takes only replicated tensors from one mesh to another."""
    ndim = tensor.shape.rank
    return target.relayout(source.relayout(tensor, source.whole(ndim)), target.whole(ndim))
