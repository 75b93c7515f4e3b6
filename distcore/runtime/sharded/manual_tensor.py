"""Per-device values outside a manual function."""

from collections.abc import Callable, Collection
from typing import Any, Protocol

import attrs

from distcore.errors import ShardingError
from distcore.sharding import Mesh, ShardingSpec
from distcore.tensors import Tensor, TensorOps, nest


class _Sharder(Protocol):
    """What `sharder.Sharder`, which makes these tensors, does for them."""

    ops: TensorOps

    def shard(self, value: Any, spec: ShardingSpec, /) -> Any: ...
    def local_shards(self, value: Any, /) -> list[Tensor]: ...
    def manual(self, function: Any, in_specs: Any, out_specs: Any, axes: Any, /, **options: Any) -> Any: ...
    def map_values(self, function: Any, tree: Any, /) -> Any: ...


@attrs.frozen(eq=False, repr=False)
class ManualTensor:
    """A value that each device along some axes of a mesh has for itself, all of one shape."""

    _sharder: _Sharder
    stacked: Any
    """The devices' values, stacked along a first dimension that `axes` split."""
    mesh: Mesh
    axes: tuple[str, ...]
    variation: Collection[str]
    """Those of the axes along which the values may differ."""

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one device's value."""
        return tuple(self.stacked.shape[1:])

    @property
    def spec(self) -> ShardingSpec:
        """The spec of `stacked` along the manual axes."""
        return ShardingSpec(self.mesh, (self.axes,))

    def local(self) -> list[Tensor]:
        """Return the values on this process's devices, as ordinary tensors. Not in traced code."""
        return [
            shard[0] for shard in self._sharder.local_shards(self._sharder.shard(self.stacked, self.spec))
        ]

    def map(self, function: Callable[..., Any], *others: "ManualTensor") -> Any:
        """Apply a function, as `Runtime.manual` would, to each device's value of this and other tensors."""
        for other in others:
            if not isinstance(other, ManualTensor) or other.spec != self.spec:
                raise ShardingError(f"{self!r} can only be combined with its like, not with {other!r:.200}.")
        ops = self._sharder.ops

        def per_device(*rows: Tensor) -> Any:
            result = function(*(ops.reshape(row, ops.shape(row)[1:]) for row in rows))
            return nest.map_leaves(ops, lambda leaf: ops.reshape(leaf, (1, *ops.shape(leaf))), result)

        known = [each.variation for each in (self, *others)]
        run = self._sharder.manual(per_device, self.spec, self.spec, self.axes, in_variation=known)
        stacked = run(self.stacked, *(other.stacked for other in others))
        found = iter(run.out_variation)
        return self._sharder.map_values(
            lambda v: attrs.evolve(self, stacked=v, variation=next(found)), stacked
        )

    def __array__(self, *args: object, **kwargs: object) -> Any:
        raise ShardingError(f"{self!r} differs between devices. Use rt.manual_to_auto, or its map or local.")

    def __repr__(self) -> str:
        return f"ManualTensor(shape={self.shape}, axes={self.axes}, mesh={self.mesh!r})"
