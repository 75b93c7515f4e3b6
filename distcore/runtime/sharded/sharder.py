"""Everything that the runtime and its variables do with sharded values."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from distcore.backend.sharding import Sharding
from distcore.control import threads
from distcore.control.store import Reduce
from distcore.errors import ShardingError
from distcore.runtime.sharded import shards
from distcore.runtime.sharded.manual import ManualFunction, find_unequal, is_whole
from distcore.runtime.sharded.manual_tensor import ManualTensor
from distcore.runtime.sharded.placing import Placer
from distcore.runtime.sharded.scope import check_automatic, current_scope
from distcore.sharding import ShardingSpec
from distcore.sharding.annotations import reshape_dim_shape
from distcore.sharding.spec import check_not_manual
from distcore.tensors import Tensor, nest
from distcore.variables import VarWrapper
from distcore.variables.placed import checked_value
from distcore.variables.storage import Write

_KEPT_CONVERSIONS = 256


class Sharder(Placer):
    """Joins placing, gathering and manual functions, and is the `Placement` of variables."""

    def __init__(self, backend: Sharding, reduce: Reduce) -> None:
        super().__init__(backend)
        backend.place = Placer(backend).place
        self._reduce = reduce
        self._conversion = functools.lru_cache(_KEPT_CONVERSIONS)(self._build_conversion)

    check_automatic = staticmethod(check_automatic)

    def map_values(self, function: Callable[[Any], Any], tree: Any) -> Any:
        """Apply a function to each value of a nest, a `Tiled` counting as one."""
        leaves, rebuild = nest.flatten(self.ops, tree, is_whole)
        return rebuild([function(leaf) for leaf in leaves])

    def shard(
        self, value: Any, spec: ShardingSpec, name: str = "The tensor", source: ShardingSpec | None = None
    ) -> Any:
        scope = current_scope()
        if scope is None:
            return self.place(value, spec, name, source)
        value = self.admit(value, name)
        tiling = self.tiling(value.shape, spec, name)
        if spec.mesh != scope.mesh:
            raise ShardingError(
                f"{name} is inside rt.manual on {scope.mesh!r}, and cannot move to {spec.mesh!r}."
            )
        check_not_manual(spec, scope.axes)
        tensor = value if self.ops.is_tensor(value) else self.ops.from_numpy(value)
        # The function computes on what it gets back, so a layout that needs padding is left to the framework.
        placeable = scope.axes != scope.mesh.axis_names and not tiling.is_padded and not tiling.folded
        return scope.region.constrain(tensor, tiling.spec) if placeable else tensor

    def shard_loosely(self, value: Any, spec: ShardingSpec, free_dims: Sequence[int]) -> Any:
        """Shard, letting a compiler choose for those of `free_dims` that the spec leaves unsplit."""
        value = self.admit(value, "The tensor")
        tiling = self.tiling(value.shape, spec, "The tensor")
        if self.is_traced(value) and tiling.storage_shape == tiling.shape and current_scope() is None:
            threads.require_owner_thread("Resharding")
            return self.backend.constrain(
                value, tiling.spec, [dim for dim in free_dims if not spec.axes_of(dim)]
            )
        return self.shard(value, spec)

    def reshape_dim(self, value: Any, dim: int, segments: int | None) -> Any:
        """Split a dimension in two. Its axes go to the first, with no traffic if they divide `segments`."""
        if segments is None:
            return value
        value = self.admit(value, "reshape_dim: the tensor")
        shape: Any = reshape_dim_shape(value.shape, dim, segments)
        dim %= len(value.shape)
        tiling = None if current_scope() else self.unpack(value)[1]
        if tiling is None:
            if not self.ops.is_tensor(value):
                return value.reshape(shape)
            sizes = self.ops.shape(value)
            return self.ops.reshape(
                value, (*sizes[:dim], segments, sizes[dim] // segments, *sizes[dim + 1 :])
            )
        wanted = tiling.spec.insert_dim(dim + 1)
        entry = tiling.spec.dims[dim] if segments % tiling.spec.parts(dim) == 0 else None
        source = tiling.spec.remove_dim(dim).insert_dim(dim, entry)
        between = source.insert_dim(dim + 1)
        local = between.shard_shape(shape)
        reshape = self.manual(lambda shard: self.ops.reshape(shard, local), source, between, None, [shape])
        return self.shard(reshape(value), wanted, source=between)

    def local_shards(self, value: Any) -> list[Tensor]:
        return value.local() if isinstance(value, ManualTensor) else shards.local_shards(self, value)

    def from_local_shards(self, pieces: Any, spec: ShardingSpec, shape: Sequence[int] | None) -> Any:
        return shards.from_local_shards(self, self._reduce, pieces, spec, shape)

    def check_replicas(self, value: Any, name: str) -> None:
        """See `shards.check_replicas`."""
        shards.check_replicas(self, value, name)

    def gather(self, value: Any) -> np.ndarray:
        check_automatic("gather")
        return shards.gather(self, value)

    def manual(self, *arguments: Any, **options: Any) -> ManualFunction:
        """Return a `ManualFunction` for distcore's own use, whose results need no checks."""
        return ManualFunction(self, *arguments, **options)

    def auto_to_manual(self, value: Any, spec: ShardingSpec) -> ManualTensor:
        name = "auto_to_manual: the tensor"
        value = self.admit(value, name)
        tiling = self.tiling(value.shape, spec, name)
        stacked = self._conversion(spec, tiling.shape, spec.mesh.axis_names, True)(value)
        return ManualTensor(self, stacked, spec.mesh, spec.mesh.axis_names, spec.used_axes)

    def manual_to_auto(self, value: ManualTensor, spec: ShardingSpec, shape: Sequence[int] | None) -> Any:
        if not isinstance(value, ManualTensor):
            raise ShardingError(f"manual_to_auto takes a ManualTensor, not a {type(value).__name__}.")
        name = "manual_to_auto: the tensor"
        local = self.tiling(value.shape, spec, f"{name} on one device").shape
        full = [size * spec.parts(dim) for dim, size in enumerate(local)] if shape is None else shape
        tiling = self.tiling(full, spec, name)
        if spec.mesh != value.mesh or tiling.shard_shape != local:
            raise ShardingError(
                f"{value!r} is not the shards of a tensor of shape {tiling.shape} under {spec!r}."
            )
        result = self._conversion(spec, tiling.shape, value.axes, False)(value.stacked)
        if not self.is_traced(result):
            shards.check_replicas(self, result, name)
        elif doubt := find_unequal(name, spec, value.variation):
            raise ShardingError(doubt)
        return result

    def read_slice(self, stacked: VarWrapper) -> Any:
        if (scope := current_scope()) is not None:
            return scope.slice_of(stacked)
        axes = stacked.spec.axes_of(0)
        return ManualTensor(self, stacked.value(), stacked.spec.mesh, axes, axes)

    def write_slice(self, stacked: VarWrapper, value: Any, how: Write, read_value: bool) -> Any:
        if (scope := current_scope()) is None:
            result = stacked.write(self._stack_slices(stacked, value), how, False)
            return self.read_slice(stacked) if read_value else result
        old = scope.slice_of(stacked)
        new = checked_value(stacked, value, tuple(old.shape))
        new = self.ops.from_numpy(new, old) if isinstance(new, np.ndarray) else new
        scope.slices[stacked] = how.apply(old, new)
        scope.written.add(stacked)
        return scope.slices[stacked] if read_value else None

    def _stack_slices(self, stacked: VarWrapper, value: Any) -> Any:
        value = value.value() if isinstance(value, VarWrapper) else value
        if isinstance(value, ManualTensor):
            return value.stacked
        mine = checked_value(stacked, value, stacked.shape[1:])
        row = mine[None] if isinstance(mine, np.ndarray) else self.ops.reshape(mine, (1, *mine.shape))
        spec = ShardingSpec(stacked.spec.mesh, (stacked.spec.axes_of(0),))
        return self.from_local_shards([row] * len(self.backend.local_ids(spec.mesh)), spec, stacked.shape)

    def _build_conversion(
        self, spec: ShardingSpec, shape: tuple[int, ...], axes: tuple[str, ...], to_manual: bool
    ) -> ManualFunction:
        rows, local = ShardingSpec(spec.mesh, (axes,)), spec.shard_shape(shape)
        if to_manual:
            return self.manual(lambda shard: self.ops.reshape(shard, (1, *local)), spec, rows, axes, [None])
        return self.manual(lambda row: self.ops.reshape(row, local), rows, spec, axes, [shape])
