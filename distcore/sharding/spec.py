"""How the dimensions of a tensor are split over the axes of a mesh."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

from distcore.errors import ShardingError
from distcore.reading import brief
from distcore.sharding.checks import MAX_DIMS, as_dim, as_int, as_ndim, as_shape
from distcore.sharding.extents import extent, shard_size
from distcore.sharding.mesh import Axes, Mesh
from distcore.sharding.picture import Picture, draw
from distcore.sharding.scopes import current_dim_prefix, current_manual_axes

Entry = str | tuple[str, ...] | None
"""What one dimension is split over: nothing, an axis, or several axes with the major one first."""

_MAX_TITLE = 300


@dataclasses.dataclass(frozen=True, init=False, repr=False)  # Not attrs, for the same reason as `Mesh`.
class ShardingSpec:
    """The mesh axes that split each dimension of a tensor, such as ``ShardingSpec(mesh, ("data", None))``.

    This is one of the five core interfaces. A backend implements it in `Sharding.to_native` and
    `Sharding.from_native`.

    Dimensions past the last entry are unsplit, so ``("data",)`` and ``("data", None)`` are equal. Devices
    that differ only along unused axes are replicas: they hold the same shard.
    """

    mesh: Mesh
    dims: tuple[Entry, ...] = dataclasses.field(compare=False)
    """One entry per dimension given. A lone axis is a string and no axis is ``None``."""
    _splits: tuple[tuple[str, ...], ...]
    """The axes of each dimension, up to the last that has any."""

    def __init__(self, mesh: Mesh, dims: Sequence[str | Sequence[str] | None]) -> None:
        splits = [_axes_of_entry(entry) for entry in _entries(mesh, dims)]
        mesh.names_of([axis for axes in splits for axis in axes])
        entries = tuple(axes[0] if len(axes) == 1 else axes or None for axes in splits)
        while splits and not splits[-1]:
            splits.pop()
        object.__setattr__(self, "mesh", mesh)
        object.__setattr__(self, "dims", entries)
        object.__setattr__(self, "_splits", tuple(splits))

    @classmethod
    def replicated(cls, mesh: Mesh, ndim: int = 0) -> "ShardingSpec":
        """Return the spec under which every device of ``mesh`` holds the whole tensor."""
        return cls(mesh, (None,) * as_ndim(ndim))

    @classmethod
    def from_mapping(cls, mesh: Mesh, mapping: Sequence[Axes | None]) -> "ShardingSpec":
        """Build a spec from a split-dims mapping: per dimension, the position of an axis, or -1 for none.

        Entries of a spec work too. The enclosing ``dim_prefix`` scopes supply the leading dimensions, and
        an axis of an enclosing ``manual_axes`` scope is refused.
        """
        entries = [*current_dim_prefix(), *_entries(mesh, mapping)]
        spec = cls(mesh, [_axes_of_mapped(mesh, entry) for entry in entries])
        check_not_manual(spec, current_manual_axes(mesh))
        return spec

    def to_mapping(self) -> tuple[int, ...]:
        """Return the split-dims mapping, without the dimensions that ``dim_prefix`` scopes supply."""
        own = self.dims[len(current_dim_prefix()) :]
        if any(isinstance(entry, tuple) for entry in own):
            raise ShardingError(f"A mapping has one axis per dimension, which cannot express {self.dims}.")
        return tuple(-1 if entry is None else self.mesh.axis_names.index(entry) for entry in own)

    @property
    def used_axes(self) -> tuple[str, ...]:
        """The axes that split some dimension, in the order of the dimensions."""
        return tuple(axis for axes in self._splits for axis in axes)

    @property
    def unused_axes(self) -> tuple[str, ...]:
        """The other axes, in the order of the mesh. Devices that differ only along them are replicas."""
        return tuple(axis for axis in self.mesh.axis_names if axis not in self.used_axes)

    @property
    def is_replicated(self) -> bool:
        """Whether every device holds the whole tensor. An axis of size 1 splits nothing."""
        return all(self.mesh.axes[axis] == 1 for axis in self.used_axes)

    def axes_of(self, dim: int) -> tuple[str, ...]:
        """Return the axes that split a dimension, major first. Negative ones count from the last entry."""
        if as_int(dim, "A dimension") < 0:
            dim = as_dim(dim, len(self.dims), "the spec")
        return self._splits[dim] if dim < len(self._splits) else ()

    def parts(self, dim: int) -> int:
        """Return the number of parts that a dimension is split into."""
        return math.prod(self.mesh.axes[axis] for axis in self.axes_of(dim))

    def with_ndim(self, ndim: int, *, name: str = "The tensor") -> "ShardingSpec":
        """Return the same spec with exactly ``ndim`` entries. ``name`` is for the error message."""
        missing = self._missing_dims(as_ndim(ndim), name)
        return ShardingSpec(self.mesh, self.dims + (None,) * missing) if missing else self

    def add_leading_dims(self, count: int = 1) -> "ShardingSpec":
        """Return the spec for a tensor that has ``count`` more dimensions in front, all unsplit."""
        return ShardingSpec(self.mesh, (None,) * as_ndim(count) + self.dims)

    def remove_leading_dims(self, count: int = 1) -> "ShardingSpec":
        """Return the spec without its first ``count`` entries."""
        if as_ndim(count) > len(self.dims):
            raise ShardingError(
                f"Cannot remove {count} dimensions from {self.dims}, which has {len(self.dims)}. "
                "Call with_ndim first if the tensor has more."
            )
        return ShardingSpec(self.mesh, self.dims[count:])

    def insert_dim(self, dim: int, entry: Entry = None) -> "ShardingSpec":
        """Return the spec with a new entry that ends up at ``dim``, as in ``numpy.expand_dims``."""
        dim = as_dim(dim, len(self.dims) + 1, "the new spec")
        return ShardingSpec(self.mesh, (*self.dims[:dim], entry, *self.dims[dim:]))

    def remove_dim(self, dim: int) -> "ShardingSpec":
        """Return the spec without the entry at ``dim``."""
        dim = as_dim(dim, len(self.dims), f"the spec {self.dims}")
        return ShardingSpec(self.mesh, self.dims[:dim] + self.dims[dim + 1 :])

    def shard_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        """Return the shape of a full shard. Shards at the end of an uneven dimension are smaller."""
        return tuple(shard_size(size, parts) for size, parts in self._cuts(shape))

    def padding(self, shape: Sequence[int]) -> tuple[int, ...]:
        """Return how many elements each dimension lacks for all its shards to be full."""
        return tuple(shard_size(size, parts) * parts - size for size, parts in self._cuts(shape))

    def padded_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        """Return ``shape`` plus its padding."""
        return tuple(shard_size(size, parts) * parts for size, parts in self._cuts(shape))

    def slices(self, shape: Sequence[int], device_id: int) -> tuple[slice, ...]:
        """Return the part of a tensor that a device holds, one slice per dimension. It may be empty."""
        cuts = self._cuts(shape)
        indices = self._part_indices(device_id, len(cuts))
        return tuple(slice(*extent(*cut, index)) for cut, index in zip(cuts, indices, strict=True))

    def local_shape(self, shape: Sequence[int], device_id: int) -> tuple[int, ...]:
        """Return the shape of the part that a device holds, without padding."""
        return tuple(piece.stop - piece.start for piece in self.slices(shape, device_id))

    def full_shape(self, local_shapes: Mapping[int, Sequence[int]]) -> tuple[int, ...]:
        """Return the shape of the whole tensor, given that of every device's unpadded shard by device id."""
        if not isinstance(local_shapes, Mapping) or set(local_shapes) != set(self.mesh.device_ids):
            raise ShardingError(
                f"The full shape needs a mapping from each of the devices {brief(self.mesh.device_ids)} to "
                f"the shape of its shard, not {brief(local_shapes)}."
            )
        shapes = {device: as_shape(local_shapes[device]) for device in self.mesh.device_ids}
        ndims = sorted({len(shape) for shape in shapes.values()})
        if len(ndims) > 1:
            raise ShardingError(f"All shards must have the same number of dimensions, but they have {ndims}.")
        self._missing_dims(ndims[0], "Each shard")
        return tuple(self._full_size(shapes, dim) for dim in range(ndims[0]))

    def picture(self, shape: Sequence[int] | None = None) -> Picture:
        """Return a drawing of which devices hold which part, to print or to show in a notebook."""
        spec, title = self, repr(self)
        if len(title) > _MAX_TITLE:
            title = title[:_MAX_TITLE] + "..."
        if shape is not None:
            shape = as_shape(shape)
            spec = self.with_ndim(len(shape), name=f"A tensor of shape {shape}")
            title += f" on shape {shape}"
        parts = [spec.parts(dim) for dim in range(len(spec.dims))]
        holders = self.mesh.transpose(self.used_axes + self.unused_axes).array.reshape(math.prod(parts), -1)
        return draw(title, parts, holders, lambda device_id: spec._name_part(shape, device_id))

    def _repr_html_(self) -> str:
        return self.picture()._repr_html_()

    def _name_part(self, shape: Sequence[int] | None, device_id: int) -> str:
        if shape is None:
            indices = enumerate(self._part_indices(device_id, len(self.dims)))
            places = [f"part {index}" if self.parts(dim) > 1 else ":" for dim, index in indices]
            return f"[{', '.join(places) or '...'}]"
        pieces = self.slices(shape, device_id)
        empty = " empty" if any(piece.start == piece.stop for piece in pieces) else ""
        return f"[{', '.join(f'{piece.start}:{piece.stop}' for piece in pieces) or '...'}]{empty}"

    def _full_size(self, shapes: Mapping[int, tuple[int, ...]], dim: int) -> int:
        first, *replicas = self.mesh.groups(self.axes_of(dim))
        sizes = [shapes[device][dim] for device in first]
        for group in replicas:
            for device, match in zip(group, first, strict=True):
                if shapes[device][dim] != shapes[match][dim]:
                    raise ShardingError(
                        f"Devices {match} and {device} hold the same part of dimension {dim} under "
                        f"{self.dims}, but their shards have shapes {shapes[match]} and {shapes[device]}."
                    )
        total, parts = sum(sizes), len(sizes)
        wanted = [stop - start for start, stop in (extent(total, parts, index) for index in range(parts))]
        if sizes != wanted:
            raise ShardingError(
                f"The shards have sizes {brief(sizes)} in dimension {dim}, but {total} elements in {parts} "
                f"parts are cut as {brief(wanted)}. Fill each shard before starting the next."
            )
        return total

    def _part_indices(self, device_id: int, ndim: int) -> list[int]:
        """Return which part of each dimension a device holds."""
        if not ndim:
            self.mesh.coordinates(device_id)  # Refuses a device outside the mesh, for scalars too.
        return [self.mesh.index(device_id, self.axes_of(dim)) for dim in range(ndim)]

    def _cuts(self, shape: Sequence[int]) -> list[tuple[int, int]]:
        """Return each dimension's size and number of parts."""
        sizes = as_shape(shape)
        self._missing_dims(len(sizes), f"A tensor of shape {sizes}")
        return [(size, self.parts(dim)) for dim, size in enumerate(sizes)]

    def _missing_dims(self, ndim: int, name: str) -> int:
        if len(self.dims) > ndim:
            raise ShardingError(
                f"{name} has {ndim} dimensions, but the spec {self.dims} has {len(self.dims)} entries. "
                "Give at most one entry per dimension."
            )
        return ndim - len(self.dims)

    def __reduce__(self) -> tuple[Any, ...]:
        return ShardingSpec, (self.mesh, self.dims)

    def __repr__(self) -> str:
        return f"ShardingSpec({self.mesh!r}, {self.dims!r})"


def check_not_manual(spec: ShardingSpec, manual: Sequence[str]) -> None:
    """Raise if a spec splits over one of the ``manual`` axes."""
    for axis in spec.used_axes:
        if axis in manual:
            raise ShardingError(
                f"{spec.dims} splits over axis {axis!r}, which is manual here: each device already "
                "sees only its own shard along it. Leave it out."
            )


def _entries(mesh: Mesh, dims: Any) -> Sequence[Any]:
    if not isinstance(mesh, Mesh):
        raise ShardingError(f"A spec needs a distcore Mesh, not {brief(mesh)}.")
    if isinstance(dims, str) or not isinstance(dims, Sequence) or len(dims) > MAX_DIMS:
        raise ShardingError(
            f"A spec takes a sequence with one entry per dimension, at most {MAX_DIMS}, such as "
            f"('data', None) or ('data',), not {brief(dims)}."
        )
    return dims


def _axes_of_entry(entry: Any) -> tuple[str, ...]:
    if entry is None:
        return ()
    if isinstance(entry, str):
        return (entry,)
    if isinstance(entry, tuple | list) and all(isinstance(axis, str) for axis in entry):
        return tuple(entry)
    raise ShardingError(
        f"An entry of a spec is None, an axis name or a tuple of axis names, not {brief(entry)}. "
        "ShardingSpec.from_mapping takes axes by position."
    )


def _axes_of_mapped(mesh: Mesh, entry: Any) -> tuple[str, ...]:
    if entry is None:
        return ()
    if not isinstance(entry, Sequence) and as_int(entry, "An entry of a mapping", -1) == -1:
        return ()
    return mesh.names_of(entry)
