"""Finding a value's layout, and converting between sharded values and a backend's equal-sized shards."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from distcore.backend.sharding import Sharding
from distcore.control import threads
from distcore.control.checks import CollectiveChecker
from distcore.control.checks.description import describe
from distcore.errors import ArgumentError, ShardingError
from distcore.runtime.sharded.guards import checksum_option
from distcore.runtime.sharded.scope import current_scope
from distcore.sharding import Mesh, ShardingSpec, Tiled, current_mesh
from distcore.sharding.tiled import Tiling
from distcore.tensors import Tensor
from distcore.tensors.dtypes import ITEM_SIZES, host_array
from distcore.variables import VarWrapper


class ShardLayouts:
    """A *sharded value* is a native global tensor where the backend holds its layout, and else `Tiled`."""

    def __init__(self, backend: Sharding) -> None:
        self.backend = backend
        self.ops = backend.ops
        self.latest_mesh: Mesh | None = None

    def default_mesh(self) -> Mesh | None:
        """Return the innermost default mesh, or else the latest that the runtime made."""
        return current_mesh() or self.latest_mesh

    def whole_spec(self, ndim: int) -> ShardingSpec:
        """Return the spec that stands for an ordinary tensor, which every process has whole."""
        mesh = self.default_mesh() or Mesh.over(self.backend.network.devices, {"data": -1})
        return ShardingSpec.replicated(mesh, ndim)

    def admit(self, value: Any, name: str) -> Any:
        """Return a tensor, a `Tiled` or an array of a dtype that distcore moves."""
        if isinstance(value, VarWrapper):
            value = value.value()
        elif not self.ops.is_tensor(value) and self.backend.is_variable(value):
            value = self.backend.as_stored(value)
        if not isinstance(value, Tiled) and not self.ops.is_tensor(value):
            if callable(value) or isinstance(value, Iterator):
                raise ArgumentError(
                    f"{name} is a {type(value).__name__}, not a tensor. For a model, pass its weights in a "
                    "list or a dict."
                )
            return host_array(value, name)
        if (dtype := self.dtype(value)) not in ITEM_SIZES:
            raise ArgumentError(f"{name} has dtype {dtype}. Use one of: {', '.join(ITEM_SIZES)}.")
        return value if isinstance(value, Tiled) else self.ops.all_rows(value)

    def dtype(self, value: Any) -> str:
        """Return the dtype of anything that `admit` returns."""
        if isinstance(value, Tiled):
            return value.dtype if value.storage is None else self.ops.dtype(value.storage)
        return value.dtype.name if isinstance(value, np.ndarray) else self.ops.dtype(value)

    def is_traced(self, value: Any) -> bool:
        """Whether anything that `admit` returns stands for a value in a function being traced."""
        native = value.storage if isinstance(value, Tiled) else value
        return self.ops.is_tensor(native) and self.ops.is_traced(native)

    def checker_of(self, spec: ShardingSpec) -> CollectiveChecker | None:
        """Return what compares a call between the ranks of a spec's mesh, if calls are compared here."""
        # An input thread places batches at another point of the program on each rank.
        if current_scope() or not (threads.is_owner_thread() or self.ops.is_tracing()):
            return None
        return self.backend.network.checker_of(spec.mesh)

    def check_same(self, call: str, value: Any, spec: ShardingSpec) -> None:
        """Raise on the ranks of a spec's mesh if each passes a value whole, and theirs differ."""
        if (checker := self.checker_of(spec)) and (option := checksum_option(checker, [value])):
            checker.check(describe(call, option))

    def exact(self, *values: Any) -> contextlib.AbstractContextManager[Any]:
        """Return the scope in which to compute on these values, so that none is narrowed."""
        wide = any(ITEM_SIZES[self.dtype(value)] == 8 for value in values)
        return self.ops.exact() if wide else contextlib.nullcontext()

    def fitted(self, shape: Any, spec: ShardingSpec, name: str) -> tuple[tuple[int, ...], ShardingSpec]:
        """Return a tensor's shape, and the spec with an entry for each dimension. It does not communicate."""
        if not isinstance(spec, ShardingSpec):
            raise ShardingError(f"{name} needs a dc.ShardingSpec, not a {type(spec).__name__}.")
        shape = tuple(shape)
        name = f"{name}, of shape {shape},"
        if None in shape:
            raise ShardingError(f"{name} has sizes that are unknown while tracing. Give it a static shape.")
        return tuple(map(int, shape)), spec.with_ndim(len(shape), name=name)

    def tiling(self, shape: Any, spec: ShardingSpec, name: str) -> Tiling:
        """Check a spec against a tensor and the job, and work out how the tensor is stored."""
        shape, spec = self.fitted(shape, spec, name)
        try:
            self.backend.register(spec.mesh)
        except ShardingError as error:
            raise ShardingError(f"{name}, of shape {shape}, cannot be placed: {error}") from None
        return Tiling(shape, spec, self.folds(spec))

    def folds(self, spec: ShardingSpec) -> bool:
        """Whether the backend cannot hold the spec even for sizes that divide."""
        return not self.backend.holds(spec, tuple(map(spec.parts, range(len(spec.dims)))))

    def unpack(self, value: Any) -> tuple[Tensor, Tiling | None]:
        """Return the native tensor, and its layout unless it is ordinary or traced code cannot tell."""
        if isinstance(value := self.backend.as_stored(value), Tiled):
            return value.storage, value.tiling
        described = self.backend.describe(value) if self.ops.is_tensor(value) else None
        if described is None:
            return value, None
        native, spec = described
        self.backend.register(spec.mesh)
        return native, Tiling(tuple(native.shape), spec.with_ndim(len(native.shape)))

    def pack(self, native: Tensor, tiling: Tiling) -> Any:
        """Undo `unpack`."""
        if self.backend.holds(tiling.spec, tiling.shape):
            return native
        return self.backend.tiled(native, tiling)

    def to_even(self, native: Tensor, tiling: Tiling) -> Tensor:
        """Return an unpacked tensor in the shape `tiling.storage_shape`."""
        return self.backend.pad(native, tiling.spec) if self._natively_uneven(tiling) else native

    def from_even(self, even: Tensor, tiling: Tiling) -> Any:
        """Return the sharded value that even storage stands for."""
        if self._natively_uneven(tiling):
            return self.backend.unpad(even, tiling.spec, tiling.shape)
        return self.pack(even, tiling)

    def _natively_uneven(self, tiling: Tiling) -> bool:
        return tiling.is_padded and self.backend.holds(tiling.spec, tiling.shape)
