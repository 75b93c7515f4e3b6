"""The memory of one tensor of the state: viewing this rank's part of it, and filling that."""

import functools
import math
from typing import Any

import numpy as np
import xxhash

from distcore.backend.checkpoints import Cell, Checkpoints
from distcore.checkpoint.state.sources import Source
from distcore.checkpoint.store import DTYPES, Box
from distcore.checkpoint.store.slices import chunk_indices, full_box, shape_of, view
from distcore.errors import ArgumentError
from distcore.sharding import Tiled
from distcore.sharding.tiled import Tiling
from distcore.tensors.buffers import aligned_empty

_HASHED_AT_ONCE = 1 << 18


class Place:
    """A cell with its shape and layout. It keeps no value alive that the cell could give again."""

    def __init__(self, framework: Checkpoints, name: str, cell: Cell) -> None:
        self._framework = framework
        self._cell = cell
        value = cell.get()
        native, self.tiling = self._unpack(value)
        self._is_tiled = isinstance(value, Tiled)
        # Bringing a tensor into a layout that a spec expresses may communicate, so it is done only once.
        self._stand_in = None if self._is_tiled or native is value else native
        self.shape: tuple[int, ...] = tuple(map(int, value.shape))
        if isinstance(native, np.ndarray):
            self.dtype = native.dtype.name
        else:
            self.dtype = str(value.dtype) if native is None else framework.ops.dtype(native)
        if self.dtype not in DTYPES:
            raise ArgumentError(
                f"A checkpoint cannot hold {name!r}, of dtype {self.dtype}. Use one of: {', '.join(DTYPES)}."
            )

    @functools.cached_property
    def boxes(self) -> list[Box]:
        """The part of the tensor on each of this rank's devices."""
        if self.tiling is None:
            return [full_box(self.shape)]
        spec = self.tiling.spec
        return [spec.slices(self.shape, device) for device in self._framework.sharding.local_ids(spec.mesh)]

    @property
    def nbytes(self) -> int:
        """The size of this rank's part."""
        return sum(math.prod(shape_of(box)) for box in self.boxes) * DTYPES[self.dtype].itemsize

    def fetch(self, box: Box | None = None) -> np.ndarray:
        """Return one of `boxes`, by default the first, if possible without copying it."""
        index = 0 if box is None else self.boxes.index(box)
        shape = shape_of(self.boxes[index])
        if 0 in shape:
            return np.empty(shape, DTYPES[self.dtype])
        return self._real_part(self._host(self._shards(self._native())[index]), shape)

    def fingerprint(self) -> str:
        """Return a hash of what this rank has of the tensor."""
        array, digest = self.fetch(), xxhash.xxh3_128(f"{self.dtype} {self.shape}".encode())
        for index in chunk_indices(array.shape, _HASHED_AT_ONCE):
            digest.update(np.ascontiguousarray(view(array, index)).reshape(-1).view(np.uint8).data)
        return digest.hexdigest()

    def fill(self, source: Source) -> Any:
        """Read this rank's part, and return the value for `Cell.put`."""
        native = self._native()
        if native is not None and self.boxes:
            native = (self._write if self._cell.in_place else self._build)(native, source)
        if self._is_tiled:
            return self._cell.get() if native is None else self._cell.get().around(native)
        return native

    def _write(self, native: Any, source: Source) -> Any:
        for box, shard in zip(self.boxes, self._shards(native), strict=True):
            if not math.prod(shape_of(box)):
                continue
            on_cpu = isinstance(shard, np.ndarray) or self._framework.ops.on_cpu(shard)
            memory = self._host(shard) if on_cpu else np.zeros(tuple(shard.shape), DTYPES[self.dtype])
            source.read(box, self._real_part(memory, shape_of(box)))
            if not on_cpu:
                self._framework.upload(shard, memory)
        return native

    def _build(self, native: Any, source: Source) -> Any:
        arrays = []
        for box in self.boxes:
            shape = self.shape if self.tiling is None else self.tiling.storage_shard_shape
            arrays.append(memory := aligned_empty(shape, DTYPES[self.dtype]))
            if math.prod(shape_of(box)) < memory.size:
                memory[...] = 0
            if math.prod(shape_of(box)):
                source.read(box, self._real_part(memory, shape_of(box)))
        if isinstance(native, np.ndarray):
            return arrays[0]
        return self._framework.build(arrays, native, self.tiling)

    def _unpack(self, value: Any) -> tuple[Any, Tiling | None]:
        if isinstance(value, np.ndarray):
            return value, None
        native, tiling = self._framework.unpack(value)
        if native is not None and self._framework.ops.is_traced(native):
            raise ArgumentError(
                "A checkpoint cannot be saved or loaded in traced code. Call this outside it."
            )
        return native, tiling

    def _native(self) -> Any:
        if self._stand_in is not None:
            return self._stand_in
        return self._cell.get().storage if self._is_tiled else self._cell.get()

    def _shards(self, native: Any) -> list[Any]:
        return [native] if isinstance(native, np.ndarray) else self._framework.shards(native, self.tiling)

    def _host(self, shard: Any) -> np.ndarray:
        return shard if isinstance(shard, np.ndarray) else self._framework.host(shard)

    def _real_part(self, shard: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        """Return a view of a shard without padding or folds, which only add dimensions of size 1."""
        if self.tiling is not None and self.tiling.folded:
            shard = shard.reshape(self.tiling.shard_shape)
        return view(shard, list(map(slice, shape)))
