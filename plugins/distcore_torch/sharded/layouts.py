"""Specs as DTensor's placements, one for each axis of a mesh. Importing this takes a second."""

import math
from collections.abc import Sequence

from torch.distributed.tensor import Placement, Replicate, Shard

from distcore import ShardingError
from distcore.sharding import Mesh, ShardingSpec
from distcore_torch import _private


def placements_of(spec: ShardingSpec) -> tuple[Placement, ...]:
    """Return the placements for a spec that DTensor holds."""
    dims = {axis: dim for dim in range(len(spec.dims)) for axis in spec.axes_of(dim)}
    return tuple(Shard(dims[axis]) if axis in dims else Replicate() for axis in spec.mesh.axis_names)


def spec_of(mesh: Mesh, placements: Sequence[Placement]) -> ShardingSpec:
    """Return the spec for sizes that divide, once any pending reduction is done."""
    if len(placements) != len(mesh.shape) or not all(isinstance(p, Placement) for p in placements):
        raise ShardingError(f"{mesh!r} needs one placement for each axis, not {placements!r:.200}.")
    splits: dict[int, list[str]] = {}
    for axis, placement in reversed(list(zip(mesh.axis_names, placements, strict=True))):
        if placement.is_replicate() or placement.is_partial():
            continue
        dim, pieces = _private.split_of(placement)
        axes = splits.setdefault(dim, [])
        # A strided shard is cut after the later axes that make its pieces, and so is minor to them.
        majors = [math.prod(mesh.axes[name] for name in axes[:count]) for count in range(len(axes) + 1)]
        if dim < 0 or pieces not in majors:
            raise ShardingError(
                f"No spec expresses {placement!r} in {tuple(placements)}. Pass the DTensor to rt.spec_of."
            )
        axes.insert(majors.index(pieces), axis)
    return ShardingSpec(mesh, [splits.get(dim) for dim in range(max(splits, default=-1) + 1)])


def holds(spec: ShardingSpec, shape: Sequence[int]) -> bool:
    """Whether DTensor, which cuts by one axis after another in the mesh's order, cuts as the spec does."""
    mesh = spec.mesh
    for dim, size in enumerate(shape):
        if len(axes := spec.axes_of(dim)) > 1:
            nested = [size]
            for axis in axes:
                nested = [part for whole in nested for part in _lengths(whole, mesh.axes[axis])]
            if list(axes) != sorted(axes, key=mesh.axis_names.index) or nested != _lengths(size, len(nested)):
                return False
    return True


def expressible(mesh: Mesh, placements: Sequence[Placement], shape: Sequence[int]) -> tuple[Placement, ...]:
    """Return the placements with `Replicate` for each one that a spec held by DTensor cannot express."""
    kept: list[Placement] = [Replicate()] * len(placements)
    for position, placement in enumerate(placements):
        if type(placement) is Shard:
            kept[position] = placement
            if not holds(spec_of(mesh, kept), shape):
                kept[position] = Replicate()
    return tuple(kept)


def _lengths(size: int, parts: int) -> list[int]:
    step = -(-size // parts)
    return [min(step, max(size - index * step, 0)) for index in range(parts)]
