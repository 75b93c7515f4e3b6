"""Sharded tensors that a framework's own type cannot express, and how they are stored instead."""

from collections.abc import Callable
from typing import Any, Self

import attrs

from distcore.errors import ShardingError
from distcore.sharding.spec import ShardingSpec
from distcore.tensors import Tensor
from distcore.tensors.nest import Container


@attrs.frozen
class Tiling:
    """A tensor's true shape and spec, and the evenly split tensor that stores it.

    The storage is padded with zeros at the end of each uneven dimension. If `folded`, a dimension split over
    several axes is also reshaped into one dimension per axis.
    """

    shape: tuple[int, ...]
    spec: ShardingSpec
    folded: bool = False

    @property
    def is_padded(self) -> bool:
        return any(self.spec.padding(self.shape))

    @property
    def shard_shape(self) -> tuple[int, ...]:
        """The shape of each device's shard, with its padding."""
        return self.spec.shard_shape(self.shape)

    @property
    def storage_spec(self) -> ShardingSpec:
        return fold_spec(self.spec) if self.folded else self.spec

    @property
    def storage_shard_shape(self) -> tuple[int, ...]:
        return fold_shard_shape(self.spec, self.shard_shape) if self.folded else self.shard_shape

    @property
    def storage_shape(self) -> tuple[int, ...]:
        spec = self.storage_spec
        return tuple(size * spec.parts(dim) for dim, size in enumerate(self.storage_shard_shape))


def fold_spec(spec: ShardingSpec) -> ShardingSpec:
    """Return the spec that has one dimension for each axis of a dimension split over several."""
    dims = range(len(spec.dims))
    return ShardingSpec(spec.mesh, [axis for dim in dims for axis in spec.axes_of(dim) or (None,)])


def fold_shard_shape(spec: ShardingSpec, shape: tuple[int, ...]) -> tuple[int, ...]:
    """Return the shape of a shard under `fold_spec`."""
    return tuple(s for dim, size in enumerate(shape) for s in (*[1] * (len(spec.axes_of(dim)) - 1), size))


class Tiled(Container):
    """A sharded tensor that the framework cannot express: a native tensor plus the true shape and spec.

    Every distcore call that takes a sharded tensor takes this. To compute on it, use `Runtime.manual`, or
    `Runtime.untile` for a native tensor without padding.
    """

    def __init__(self, storage: Tensor | None, tiling: Tiling, dtype: str | None = None) -> None:
        """`dtype` is needed only without storage."""
        self.storage = storage
        """The padded or reshaped native tensor. None in a process that has no device in the mesh."""
        self.tiling = tiling
        self._dtype = dtype

    @property
    def dtype(self) -> Any:
        return self._dtype if self.storage is None else self.storage.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self.tiling.shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def spec(self) -> ShardingSpec:
        return self.tiling.spec

    def open(self) -> tuple[list[Any], Callable[[list[Any]], Self | None]]:
        # A gradient that does not exist stays None.
        return [self.storage], lambda new: self.around(new[0]) if new[0] is not None else None

    def around(self, storage: Tensor) -> Self:
        """Return a `Tiled` of the same shape and spec with other storage, such as a gradient."""
        return type(self)(storage, self.tiling)

    def __array__(self, *args: object, **kwargs: object) -> Any:
        raise ShardingError(
            f"{self!r} holds padding. Use rt.gather for NumPy, or rt.untile for a native tensor."
        )

    def __repr__(self) -> str:
        return f"Tiled(shape={self.shape}, dtype={self.dtype}, spec={self.spec!r})"
