"""Putting values on a mesh, and moving them from one layout to another."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from distcore.backend.sharding import Program, Region, Sharding
from distcore.control import threads
from distcore.errors import ShardingError
from distcore.runtime.sharded.blocks import apply_moves
from distcore.runtime.sharded.layouts import ShardLayouts
from distcore.sharding import ShardingSpec, Tiled
from distcore.sharding.moves import plan_moves
from distcore.sharding.tiled import Tiling
from distcore.tensors import Tensor
from distcore.tensors.dtypes import FLOATS

_KEPT_PROGRAMS = 1024


class Placer(ShardLayouts):
    """Shards and reshards. Gradients go back by the opposite reshard."""

    def __init__(self, backend: Sharding) -> None:
        super().__init__(backend)
        self._program = functools.lru_cache(_KEPT_PROGRAMS)(self._build_program)

    def place(self, value: Any, spec: ShardingSpec, name: str, source: ShardingSpec | None = None) -> Any:
        """Return any value as a sharded one. `source` is the layout of a tensor that cannot tell its own."""
        value = self.admit(value, name)
        target = self.tiling(value.shape, spec, name)
        with self.exact(value):
            native, held = self.unpack(value)
            if held is None and source is not None:
                native, held = self.unpack(self.place(value, source, name))
                held = held or self.tiling(value.shape, source, name)
            if not self.backend.local_ids(spec.mesh):
                _check_devices(held, target, name)
                return self.backend.tiled(None, target, self.dtype(value))
            if held == target:
                return self.pack(native, target)
            return self.from_even(self.even(native, held, target, name), target)

    def even(self, native: Any, held: Tiling | None, target: Tiling, name: str) -> Tensor:
        """Return the even storage of an unpacked value under a layout in which this process has a device."""
        if held == target:
            return self.to_even(native, target)
        if held is not None:
            _check_devices(held, target, name)
            return self._move(self.to_even(native, held), held, target)
        if not isinstance(native, np.ndarray):
            return self._constrain(native, target)
        spec = target.spec
        parts: list[Any] = [(*spec.slices(target.shape, i), ...) for i in self.backend.local_ids(spec.mesh)]
        return self._from_shards([native[part] for part in parts], target)

    def assemble(self, shards: Sequence[Any], tiling: Tiling) -> Any:
        """Make a sharded value from this process's shards, which have the right shapes and no padding."""
        return self.from_even(self._from_shards(shards, tiling), tiling)

    def untile(self, value: Any) -> Any:
        """Return a `Tiled` as a native tensor, gathering only the dimensions that the backend cannot hold."""
        if not isinstance(value, Tiled):
            return value
        if value.storage is None:
            raise ShardingError(f"This process has no device in the mesh of {value!r}. Use rt.gather.")
        entries: list[Any] = [None] * value.ndim
        for dim in range(value.ndim):
            entries[dim] = value.spec.axes_of(dim)
            if not self.backend.holds(ShardingSpec(value.spec.mesh, entries), value.shape):
                entries[dim] = None
        return self.place(value, ShardingSpec(value.spec.mesh, entries), "untile: the tensor")

    def _from_shards(self, shards: Sequence[Any], tiling: Tiling) -> Tensor:
        stored = []
        for shard in shards:
            if isinstance(shard, np.ndarray):
                gaps = [(0, full - size) for size, full in zip(shard.shape, tiling.shard_shape, strict=True)]
                padded = np.pad(shard, gaps) if shard.shape != tiling.shard_shape else shard
                stored.append(padded.reshape(tiling.storage_shard_shape))
            else:
                stored.append(self._reshaped(shard, tiling.shard_shape, tiling.storage_shard_shape))
        return self.backend.from_shards(stored, tiling.storage_spec)

    def _constrain(self, native: Tensor, target: Tiling) -> Tensor:
        if self.ops.is_traced(native):  # It may be split, and cannot tell.
            threads.require_owner_thread("Resharding")
        padded_shape = target.spec.padded_shape(target.shape)
        stored = self._reshaped(native, padded_shape, target.storage_shape)
        return self.backend.constrain(stored, target.storage_spec)

    def _reshaped(self, tensor: Tensor, padded_shape: tuple[int, ...], shape: tuple[int, ...]) -> Tensor:
        for dim, size in enumerate(padded_shape):
            tensor = self.ops.pad_to(tensor, dim, size)
        return tensor if shape == padded_shape else self.ops.reshape(tensor, shape)

    def _move(self, even: Tensor, source: Tiling, target: Tiling) -> Tensor:
        if source.spec.used_axes or source.spec.mesh != target.spec.mesh:  # Else each device keeps a part.
            threads.require_owner_thread("Resharding")

        def forward(tensor: Tensor) -> Tensor:
            return self._program(source, target)([tensor])[0][0]

        def backward(gradient: Tensor) -> Tensor:
            return self._program(target, source)([gradient])[0][0]

        return self.ops.linear(forward, backward, even) if self.ops.dtype(even) in FLOATS else forward(even)

    def _build_program(self, source: Tiling, target: Tiling) -> Program:
        ops, mesh = self.ops, source.spec.mesh
        moves = plan_moves(source.shape, source.spec, target.spec) if math.prod(source.shape) else []

        def body(region: Region, shards: list[Tensor]) -> list[list[Tensor]]:
            shard = apply_moves(ops, region, ops.reshape(shards[0], source.shard_shape), source, moves)
            return [[ops.reshape(shard, target.storage_shard_shape)]]

        return self.backend.per_device(
            body, mesh, mesh.axis_names, [source.storage_spec], [target.storage_spec]
        )


def _check_devices(held: Tiling | None, target: Tiling, name: str) -> None:
    if held is not None and set(held.spec.mesh.device_ids) != set(target.spec.mesh.device_ids):
        raise ShardingError(
            f"{name} is on {held.spec.mesh!r} and cannot move to {target.spec.mesh!r}, which has other "
            "devices. Gather it, and shard the result."
        )
