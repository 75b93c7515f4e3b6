"""XLA's ``OpSharding``, the placement format that TensorFlow and JAX share."""

import enum
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from distcore.errors import ShardingError, offer
from distcore.reading import brief
from distcore.sharding import xla_wire
from distcore.sharding.checks import as_int, as_ints
from distcore.sharding.mesh import MAX_AXES, MAX_DEVICES, Mesh
from distcore.sharding.scopes import current_manual_axes
from distcore.sharding.spec import ShardingSpec, check_not_manual


class OpShardingType(enum.IntEnum):
    """The kinds of ``OpSharding``, and of its subgroups, under XLA's numbers. ``OTHER`` means tiled."""

    REPLICATED = 0
    MAXIMAL = 1
    OTHER = 3
    MANUAL = 4
    UNKNOWN = 5


def _as_type(value: Any) -> OpShardingType:
    key = value if isinstance(value, str) else as_int(value, "The type of an OpSharding")
    for kind in OpShardingType:
        if key in (kind.name, kind.value):
            return kind
    raise ShardingError(
        f"An OpSharding of type {brief(value)} does not place one tensor. "
        + offer(value, OpShardingType.__members__)
    )


def _as_types(values: Any) -> tuple[OpShardingType, ...]:
    if isinstance(values, str) or not isinstance(values, Iterable):
        raise ShardingError(f"last_tile_dims must be a sequence of types, not {brief(values)}.")
    return tuple(map(_as_type, values))


def _as_tiles(values: Any) -> tuple[int, ...]:
    return as_ints(values, "tile_assignment_dimensions", 1)


def _as_devices(values: Any) -> tuple[int, ...]:
    return as_ints(values, "tile_assignment_devices", 0)


def _as_flag(value: Any) -> bool:
    if value not in (False, True):
        raise ShardingError(f"replicate_on_last_tile_dim must be true or false, not {brief(value)}.")
    return bool(value)


@attrs.frozen
class OpSharding:
    """An XLA ``OpSharding``, with XLA's field names. An iota list is expanded to its devices."""

    type: OpShardingType = attrs.field(default=OpShardingType.REPLICATED, converter=_as_type)
    tile_assignment_dimensions: tuple[int, ...] = attrs.field(default=(), converter=_as_tiles)
    tile_assignment_devices: tuple[int, ...] = attrs.field(default=(), converter=_as_devices)
    replicate_on_last_tile_dim: bool = attrs.field(default=False, converter=_as_flag)
    last_tile_dims: tuple[OpShardingType, ...] = attrs.field(default=(), converter=_as_types)

    def __attrs_post_init__(self) -> None:
        devices = self.tile_assignment_devices
        if self.type is OpShardingType.MAXIMAL:
            if len(devices) != 1:
                raise ShardingError(f"A MAXIMAL OpSharding names one device, not {brief(devices)}.")
            # TensorFlow writes the one tile and XLA leaves it out; both must read as the same value.
            object.__setattr__(self, "tile_assignment_dimensions", (1,))
        if self.type is not OpShardingType.OTHER:
            return
        self._tile_mesh()  # Refuses devices that are repeated or do not fill the tiles.
        if self.replicate_on_last_tile_dim and self.last_tile_dims:
            raise ShardingError("An OpSharding sets replicate_on_last_tile_dim or last_tile_dims, not both.")
        allowed = {OpShardingType.MANUAL, OpShardingType.REPLICATED}
        if self._ndim < 0 or not allowed.issuperset(self.last_tile_dims):
            raise ShardingError(
                f"last_tile_dims must mark at most the {len(self.tile_assignment_dimensions)} tile "
                f"dimensions MANUAL or REPLICATED, not {brief([kind.name for kind in self.last_tile_dims])}."
            )

    @classmethod
    def maximal(cls, device_id: int) -> "OpSharding":
        """Return the sharding that puts the whole tensor on one device."""
        return cls(OpShardingType.MAXIMAL, (1,), (device_id,))

    @classmethod
    def from_spec(
        cls, spec: ShardingSpec | None, *, logical_ids: bool = False, always_tiled: bool = False
    ) -> "OpSharding":
        """Convert a spec that has one entry per dimension (see ``with_ndim``). ``None`` is replicated.

        The axes of enclosing ``manual_axes`` scopes become manual subgroups. With ``logical_ids``, devices
        go by their position in the mesh, as in JAX. With ``always_tiled``, a spec that splits nothing gives
        a single tile, not ``REPLICATED``.
        """
        if spec is None:
            return cls()
        mesh = Mesh(spec.mesh.axes) if logical_ids else spec.mesh
        manual = current_manual_axes(mesh)
        check_not_manual(spec, manual)
        if spec.is_replicated and not manual and not always_tiled:
            return cls()
        placed = (*spec.used_axes, *manual)
        unused = [axis for axis in mesh.axis_names if axis not in placed]
        tiles = [spec.parts(dim) for dim in range(len(spec.dims))] + [mesh.axes[axis] for axis in manual]
        subgroups = [OpShardingType.MANUAL] * len(manual)
        if unused:
            tiles.append(mesh.axis_size(unused))
            subgroups.append(OpShardingType.REPLICATED)
        devices = mesh.transpose([*placed, *unused]).device_ids
        if manual:
            return cls(OpShardingType.OTHER, tiles, devices, last_tile_dims=subgroups)
        return cls(OpShardingType.OTHER, tiles, devices, replicate_on_last_tile_dim=bool(unused))

    def to_spec(self, mesh: Mesh | None = None, *, logical_ids: bool = False) -> ShardingSpec | None:
        """Return the spec that places a tensor the same way. Every type but ``OTHER`` reads as replicated.

        Without ``mesh``, the array of tiles becomes the mesh, and a sharding that has no tiles gives
        ``None``. With one, the spec uses its axes, or the call fails if they cannot express the placement.
        """
        if self.type is not OpShardingType.OTHER:
            return None if mesh is None else ShardingSpec.replicated(mesh)
        tiles = self._tile_mesh()
        if mesh is None:
            return ShardingSpec(tiles, tiles.axis_names[: self._ndim])
        own = Mesh(mesh.axes) if logical_ids else mesh
        if sorted(own.device_ids) != sorted(tiles.device_ids):
            raise ShardingError(
                f"The OpSharding is over the {tiles.size} devices {brief(tiles.device_ids)}, which are not "
                f"those of {own!r}. If they are positions in the mesh, pass logical_ids=True."
            )
        by_id = np.argsort(tiles.array, axis=None)
        positions = by_id[np.searchsorted(tiles.array.ravel(), own.array, sorter=by_id)]
        parts = np.unravel_index(positions, tiles.shape)[: self._ndim]
        return ShardingSpec(mesh, [_axes_that_split(mesh, part, dim) for dim, part in enumerate(parts)])

    @classmethod
    def from_proto(cls, proto: Any) -> "OpSharding":
        """Read a mapping of XLA's field names, or an object that has them as attributes."""
        if isinstance(proto, Mapping):
            fields = dict(proto)
        elif hasattr(proto, "SerializeToString"):
            # Only the bytes show every field: JAX's class hides some, such as named_sharding.
            return cls.from_bytes(proto.SerializeToString())
        elif hasattr(proto, "type") and hasattr(proto, "tile_assignment_dimensions"):
            names = [*xla_wire.FIELDS.values(), *xla_wire.REFUSED.values()]
            fields = {name: getattr(proto, name) for name in names if hasattr(proto, name)}
        else:
            raise ShardingError(f"Expected an OpSharding message or a mapping of its fields: {brief(proto)}.")
        for name in list(fields):
            if name in xla_wire.REFUSED.values() and fields[name]:
                raise xla_wire.unsupported_field(name)
            if name in (*xla_wire.REFUSED.values(), *xla_wire.IGNORED.values()):
                del fields[name]
            elif name not in xla_wire.FIELDS.values():
                valid = offer(name, xla_wire.FIELDS.values())
                raise ShardingError(f"An OpSharding has no field {brief(name)}. {valid}")
        shape = as_ints(fields.pop("iota_reshape_dims", ()), "iota_reshape_dims", 1)
        order = as_ints(fields.pop("iota_transpose_perm", ()), "iota_transpose_perm", 0)
        if shape or order:
            if _as_devices(fields.get("tile_assignment_devices", ())):
                raise ShardingError("An OpSharding lists its devices or gives an iota list, not both.")
            fields["tile_assignment_devices"] = _expand_iota(shape, order)
        return cls(**fields)

    @classmethod
    def from_bytes(cls, data: bytes) -> "OpSharding":
        """Read a serialized message, such as TensorFlow keeps in an ``_XlaSharding`` attribute."""
        if not isinstance(data, bytes | bytearray | memoryview):
            raise ShardingError(f"A serialized OpSharding is bytes, not {brief(data)}.")
        return cls.from_proto(xla_wire.decode(bytes(data)))

    def to_dict(self, *, iota: bool = False) -> dict[str, Any]:
        """Return the fields as plain data, with types by name, fit for JSON or a protobuf constructor.

        With ``iota``, the devices are written as an iota list if they form one.
        """
        fields: dict[str, Any] = {"type": self.type.name}
        if self.type in (OpShardingType.OTHER, OpShardingType.MAXIMAL):
            fields["tile_assignment_dimensions"] = list(self.tile_assignment_dimensions)
            fields["tile_assignment_devices"] = list(self.tile_assignment_devices)
        if self.type is OpShardingType.OTHER:
            fields["replicate_on_last_tile_dim"] = self.replicate_on_last_tile_dim
            fields["last_tile_dims"] = [kind.name for kind in self.last_tile_dims]
            if iota and (found := _find_iota(self.tile_assignment_devices)):
                del fields["tile_assignment_devices"]
                fields["iota_reshape_dims"], fields["iota_transpose_perm"] = found
        return fields

    def to_bytes(self, *, iota: bool = False) -> bytes:
        """Return the serialized message, which ``ParseFromString`` takes in TensorFlow and in JAX."""
        numbers: dict[str, Any] = {"type": self.type, "last_tile_dims": self.last_tile_dims}
        return xla_wire.encode(self.to_dict(iota=iota) | numbers)

    @property
    def _ndim(self) -> int:
        """How many of the tile dimensions belong to the tensor."""
        subgroups = len(self.last_tile_dims) + self.replicate_on_last_tile_dim
        return len(self.tile_assignment_dimensions) - subgroups

    def _tile_mesh(self) -> Mesh:
        shape, devices = self.tile_assignment_dimensions, self.tile_assignment_devices
        if not 1 <= len(shape) <= MAX_AXES or math.prod(shape) != len(devices):
            raise ShardingError(
                f"A tiled OpSharding needs 1 to {MAX_AXES} tile dimensions that multiply to its "
                f"{len(devices)} devices, not {brief(shape)}."
            )
        return Mesh.from_array(np.reshape(devices, shape))


def _axes_that_split(mesh: Mesh, part: np.ndarray, dim: int) -> tuple[str, ...]:
    """Return the axes, major first, that split a dimension so that each device holds its ``part``."""
    # An axis's stride is the part of the device that is one step from the first along it.
    strides = {
        axis: int(part.take(1, position).flat[0])
        for position, (axis, size) in enumerate(mesh.axes.items())
        if size > 1
    }
    axes = tuple(sorted(filter(strides.get, strides), key=strides.__getitem__, reverse=True))
    places = dict(zip(mesh.axis_names, np.indices(mesh.shape, sparse=True), strict=True))
    counted = np.zeros_like(part)
    for axis in axes:
        counted = counted * mesh.axes[axis] + places[axis]
    if not np.array_equal(counted, part):
        raise ShardingError(
            f"No axes of {mesh!r} split dimension {dim} as this OpSharding does. Call to_spec() without a "
            "mesh to get one that fits."
        )
    return axes


def _expand_iota(shape: Sequence[int], order: Sequence[int]) -> list[int]:
    if len(shape) > MAX_AXES or math.prod(shape) > MAX_DEVICES:
        raise ShardingError(
            f"An iota list has at most {MAX_AXES} dimensions and {MAX_DEVICES} devices, not {brief(shape)}."
        )
    if sorted(order) != list(range(len(shape))):
        raise ShardingError(f"iota_transpose_perm {brief(order)} must reorder the dimensions of {shape}.")
    return np.arange(math.prod(shape)).reshape(shape).transpose(order).ravel().tolist()


def _find_iota(devices: Sequence[int]) -> tuple[list[int], list[int]] | None:
    """Return the shape and the order of dimensions whose iota list is ``devices``, if there are any."""
    # A transposed iota consists of nested arithmetic sequences, which are found from the innermost out.
    runs: list[tuple[int, int]] = []
    rest = devices
    while len(rest) > 1:
        stride = rest[1]
        length = next((at for at, device in enumerate(rest) if device != at * stride), len(rest))
        if length < 2 or len(rest) % length:
            return None
        runs.insert(0, (stride, length))
        rest = rest[::length]
    runs = runs or [(1, 1)]
    major_first = sorted(runs, reverse=True)
    shape, order = [length for _, length in major_first], [major_first.index(run) for run in runs]
    return (shape, order) if _expand_iota(shape, order) == list(devices) else None
