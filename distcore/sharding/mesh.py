"""Named axes over the devices of a job."""

import dataclasses
import math
import warnings
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

import numpy as np

from distcore.cluster import Device
from distcore.errors import ShardingError, offer
from distcore.reading import brief
from distcore.sharding.checks import as_int, as_ints

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

MAX_DEVICES = 1 << 20
MAX_AXES = 32

Axis = str | int
"""An axis of a mesh, by name or by position."""
Axes = Axis | Sequence[Axis]
"""One axis, or several with the major one, which varies slowest, first."""


# Not attrs: `tf.nest` takes those classes apart, and calls the constructor with the fields.
@dataclasses.dataclass(frozen=True, init=False, eq=False, repr=False)
class Mesh:
    """An array of device ids whose axes have names, such as ``Mesh({"data": 4, "model": 2})``.

    This is one of the five core interfaces. A backend implements it in `Sharding.make_mesh`, which returns
    the framework's own mesh.

    ``device_ids`` is flat or shaped like the mesh, and may be any of the job's devices in any order. It
    defaults to 0, 1, 2 and so on.
    """

    axis_names: tuple[str, ...]
    shape: tuple[int, ...]
    device_ids: tuple[int, ...]
    """Flat, in row-major order."""
    name: str
    device_type: str | None
    """``None`` for the job's own devices; ``"cpu"`` for the CPUs of their hosts."""

    def __init__(
        self,
        axes: Mapping[str, int],
        device_ids: "ArrayLike | None" = None,
        *,
        name: str = "",
        device_type: str | None = None,
    ) -> None:
        sizes = _checked_axes(axes)
        if not isinstance(name, str):
            raise ShardingError(f"The name of a mesh must be a string, not {brief(name)}.")
        if device_type is not None and not (isinstance(device_type, str) and device_type.isalnum()):
            raise ShardingError(f"device_type must be None or a word like 'cpu', not {brief(device_type)}.")
        object.__setattr__(self, "axis_names", tuple(sizes))
        object.__setattr__(self, "shape", tuple(sizes.values()))
        object.__setattr__(self, "device_ids", _checked_ids(device_ids, sizes))
        object.__setattr__(self, "name", name)
        object.__setattr__(self, "device_type", device_type and device_type.lower())

    @classmethod
    def from_array(cls, device_ids: "ArrayLike") -> "Mesh":
        """Return the mesh shaped like an array of device ids, with axes named ``axis0``, ``axis1``, ..."""
        ids = _as_array(device_ids)
        return cls({f"axis{position}": size for position, size in enumerate(ids.shape)}, ids)

    @classmethod
    def over(cls, devices: Sequence[Device], axes: Mapping[str, int], *, name: str = "") -> "Mesh":
        """Arrange all of ``devices`` so that the last axes cross hosts as little as they can.

        One axis may have size -1, and takes the devices that the others leave.
        """
        sizes = _fitted_axes(axes, len(devices))
        hosts: dict[int, list[int]] = {}
        for device in devices:
            hosts.setdefault(device.host, []).append(device.id)
        # A block is the devices that differ only along the last axes. Whole blocks, largest first, are taken
        # from every host before any host's leftover devices, so that few blocks span two hosts.
        ids: list[int] = []
        block = len(devices)
        for size in sizes.values():
            block //= size
            for free in hosts.values():
                whole = len(free) - len(free) % block
                ids += free[:whole]
                del free[:whole]
        return cls(sizes, ids, name=name)

    @classmethod
    def non_pod_2d(cls, axes: Mapping[str, int], physical_shape: Sequence[int], *, name: str = "") -> "Mesh":
        """Lay two axes over an X by Y grid of chips with C cores each and no wrap-around links.

        Both axes then form rings whose neighbours are at most two links apart.
        """
        physical = as_ints(physical_shape, "The physical shape", 1)
        if len(physical) != 3:
            raise ShardingError(f"The physical shape must be (X, Y, cores per chip), not {brief(physical)}.")
        sizes = _fitted_axes(axes, math.prod(physical))
        if len(sizes) != 2:
            raise ShardingError(f"This order needs a mesh of 2 axes, but {sizes} has {len(sizes)}.")
        outer, inner = sizes
        if sizes[inner] != physical[1] * physical[2]:
            warnings.warn(
                f"Axis {inner!r} has size {sizes[inner]}, but a row of chips has {physical[1] * physical[2]} "
                "cores, so its rings do not follow the links.",
                stacklevel=2,
            )
        ids = np.arange(math.prod(physical)).reshape(physical).transpose(0, 2, 1).copy()
        ids[:, 1:2] = ids[:, 1:2, ::-1].copy()
        return cls(sizes, ids.ravel(), name=name).zigzag(outer)

    @property
    def size(self) -> int:
        """The number of devices."""
        return len(self.device_ids)

    @cached_property
    def axes(self) -> Mapping[str, int]:
        """The size of each axis, in order. Read-only."""
        return MappingProxyType(dict(zip(self.axis_names, self.shape, strict=True)))

    @cached_property
    def array(self) -> np.ndarray:
        """The device ids in the shape of the mesh. Read-only."""
        frozen = np.array(self.device_ids, np.int64).tobytes()
        return np.frombuffer(frozen, np.int64).reshape(self.shape)

    def names_of(self, axes: Axes) -> tuple[str, ...]:
        """Return the names of ``axes``, refusing any that is unknown or repeated."""
        several = isinstance(axes, Sequence) and not isinstance(axes, str)
        names = tuple(map(self._name_of, axes if several else (axes,)))  # type: ignore[arg-type]
        if len(set(names)) < len(names):
            repeated = next(name for name in self.axis_names if names.count(name) > 1)
            raise ShardingError(f"Axis {repeated!r} is used twice in {brief(names)}. Use each axis once.")
        return names

    def axis_size(self, axes: Axes) -> int:
        """Return the product of the sizes of ``axes``."""
        return math.prod(self.axes[name] for name in self.names_of(axes))

    def coordinates(self, device_id: int) -> dict[str, int]:
        """Return a device's position along each axis."""
        position = self._positions.get(as_int(device_id, "A device id"))
        if position is None:
            raise ShardingError(
                f"Device {device_id} is not in {self!r}, whose devices are {brief(self.device_ids)}."
            )
        places = []
        for size in reversed(self.shape):
            position, place = divmod(position, size)
            places.append(place)
        return dict(zip(self.axis_names, reversed(places), strict=True))

    def index(self, device_id: int, axes: Axes) -> int:
        """Return a device's position along ``axes``, flattened into one axis, major first."""
        places = self.coordinates(device_id)
        index = 0
        for name in self.names_of(axes):
            index = index * self.axes[name] + places[name]
        return index

    def groups(self, axes: Axes) -> tuple[tuple[int, ...], ...]:
        """Return the sets of devices that differ only along ``axes``, each ordered by :meth:`index`."""
        names = self.names_of(axes)
        others = [name for name in self.axis_names if name not in names]
        table = self.transpose([*others, *names]).array.reshape(-1, self.axis_size(names))
        return tuple(map(tuple, table.tolist()))

    def transpose(self, axes: Sequence[Axis]) -> "Mesh":
        """Return the mesh with all its axes in a new order. Every device keeps its coordinates."""
        names = self.names_of(axes)
        if len(names) != len(self.shape):
            raise ShardingError(f"A new order must list all of {self.axis_names}, not only {names}.")
        return self._with(names, self.array.transpose([self.axis_names.index(name) for name in names]))

    def submesh(self, selection: Mapping[str, int | slice]) -> "Mesh":
        """Return part of the mesh. An integer picks one position and drops the axis; a slice keeps it."""
        if not isinstance(selection, Mapping):
            raise ShardingError(f"Select with a mapping such as {{'data': 0}}, not {brief(selection)}.")
        picks = dict.fromkeys(self.axis_names, slice(None)) | dict(
            zip(self.names_of(list(selection)), selection.values(), strict=True)
        )
        for name, pick in picks.items():
            try:
                found = range(self.axes[name])[pick]
            except (IndexError, TypeError, ValueError):
                found = range(0)
            if found == range(0) or isinstance(pick, bool):
                raise ShardingError(
                    f"{brief(pick)} selects nothing on axis {name!r}, of size {self.axes[name]}."
                )
        kept = [name for name, pick in picks.items() if isinstance(pick, slice)]
        if not kept:
            raise ShardingError("A sub-mesh needs at least one axis. Select one with a slice to keep it.")
        return self._with(kept, self.array[tuple(picks.values())])

    def along(self, axes: Axes, device_id: int) -> "Mesh":
        """Return the sub-mesh that has only ``axes``, in that order, and passes through a device."""
        names = self.names_of(axes)
        fixed = {name: place for name, place in self.coordinates(device_id).items() if name not in names}
        return self.submesh(fixed).transpose(names)

    def zigzag(self, axis: Axis) -> "Mesh":
        """Reorder an axis as 0, 2, 4, ..., 5, 3, 1, so that a ring on a line of devices has short hops."""
        position = self.axis_names.index(self._name_of(axis))
        line = range(self.shape[position])
        return self._with(self.axis_names, self.array.take([*line[::2], *line[1::2][::-1]], position))

    def host_mesh(self) -> "Mesh":
        """Return the unnamed mesh in which each device is replaced by a CPU device of its host."""
        return Mesh(self.axes, self.array, device_type="cpu")

    def per_host_mesh(self, devices: Sequence[Device]) -> "Mesh":
        """Return a mesh of one CPU device per host of this mesh, for example to hold embedding tables.

        ``devices`` are the job's. The one axis is named like this mesh's first, and each host appears under
        the lowest id that it has in this mesh.
        """
        host_of = {device.id: device.host for device in devices}
        first: dict[int, int] = {}
        for device_id in sorted(self.device_ids):
            if device_id not in host_of:
                raise ShardingError(f"Device {device_id} of {self!r} is not among the {len(devices)} given.")
            first.setdefault(host_of[device_id], device_id)
        ids = [first[host] for host in sorted(first)]
        return Mesh({self.axis_names[0]: len(ids)}, ids, device_type="cpu")

    def _with(self, names: Sequence[str], ids: np.ndarray) -> "Mesh":
        axes = dict(zip(names, ids.shape, strict=True))
        return Mesh(axes, ids, name=self.name, device_type=self.device_type)

    def _name_of(self, axis: Axis) -> str:
        if isinstance(axis, str):
            if axis not in self.axes:
                raise ShardingError(f"{self!r} has no axis {brief(axis)}. {offer(axis, self.axis_names)}")
            return axis
        position, count = as_int(axis, "An axis that is not a name"), len(self.shape)
        if not -count <= position < count:
            raise ShardingError(f"{self!r} has no axis number {position}. Use 0 to {count - 1}, or a name.")
        return self.axis_names[position]

    @cached_property
    def _positions(self) -> dict[int, int]:
        return {device_id: position for position, device_id in enumerate(self.device_ids)}

    @cached_property
    def _key(self) -> tuple[Any, ...]:
        # The ids are bytes, because those cache their hash and compare quickly.
        return self.axis_names, self.shape, self.name, self.device_type, self.array.tobytes()

    def __eq__(self, other: object) -> bool:
        return self._key == other._key if isinstance(other, Mesh) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._key)

    def __contains__(self, device_id: object) -> bool:
        return device_id in self._positions

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(Mesh, name=self.name, device_type=self.device_type), (dict(self.axes), self.device_ids)

    def __repr__(self) -> str:
        parts = [repr(dict(self.axes))]
        if self.device_ids != tuple(range(self.size)):
            parts.append(brief(list(self.device_ids[:9])))
        if self.name:
            parts.append(f"name={brief(self.name)}")
        if self.device_type:
            parts.append(f"device_type={self.device_type!r}")
        return f"Mesh({', '.join(parts)})"


def _checked_axes(axes: Mapping[str, int], *, allow_rest: bool = False) -> dict[str, int]:
    if not isinstance(axes, Mapping) or not 1 <= len(axes) <= MAX_AXES:
        raise ShardingError(
            f"A mesh takes a mapping of 1 to {MAX_AXES} axis names to sizes, such as {{'data': 4}}, "
            f"not {brief(axes)}."
        )
    sizes = {}
    for name, size in axes.items():
        if not isinstance(name, str) or not name:
            raise ShardingError(f"The name of an axis must be a non-empty string, not {brief(name)}.")
        sizes[name] = size = as_int(size, f"The size of axis {brief(name)}")
        if size < 1 and not (allow_rest and size == -1):
            remedy = "" if allow_rest else " Only rt.mesh and Mesh.over, which know the devices, take -1."
            raise ShardingError(f"The size of axis {brief(name)} must be at least 1, not {size}.{remedy}")
    if (total := abs(math.prod(sizes.values()))) > MAX_DEVICES:
        raise ShardingError(f"A mesh has at most {MAX_DEVICES} devices, but {sizes} makes {total}.")
    return sizes


def _fitted_axes(axes: Mapping[str, int], count: int) -> dict[str, int]:
    """Return the sizes with any -1 worked out, so that they multiply to ``count``."""
    sizes = _checked_axes(axes, allow_rest=True)
    rest = [name for name, size in sizes.items() if size == -1]
    known = abs(math.prod(sizes.values()))
    if len(rest) > 1:
        raise ShardingError(f"Only one axis may have size -1, but {sizes} has {len(rest)}.")
    if rest and count and count % known == 0:
        return _checked_axes(sizes | {rest[0]: count // known})
    if rest or known != count:
        needs = f"a multiple of {known}" if rest else known
        raise ShardingError(
            f"The mesh {sizes} needs {needs} devices, but there are {count}. Choose sizes that multiply to "
            f"{count}."
        )
    return sizes


def _as_array(device_ids: "ArrayLike") -> np.ndarray:
    try:
        return np.asarray(device_ids)
    except ValueError as error:
        raise ShardingError(f"The device ids {brief(device_ids)} are not a rectangular array.") from error


def _checked_ids(device_ids: "ArrayLike | None", sizes: dict[str, int]) -> tuple[int, ...]:
    shape = tuple(sizes.values())
    total = math.prod(shape)
    if device_ids is None:
        return tuple(range(total))
    ids = _as_array(device_ids)
    if ids.shape not in (shape, (total,)):
        raise ShardingError(
            f"The mesh {sizes} needs {total} device ids, flat or of shape {shape}, but they have shape "
            f"{ids.shape}."
        )
    if ids.dtype.kind not in "iu" or ids.min() < 0 or ids.max() >= 2**31:
        raise ShardingError(f"Device ids must be integers from 0 to 2**31 - 1, not {brief(device_ids)}.")
    ordered = np.sort(ids, axis=None)
    if len(repeated := ordered[1:][ordered[1:] == ordered[:-1]]):
        raise ShardingError(f"Device {repeated[0]} appears more than once in the mesh. Use each device once.")
    return tuple(ids.ravel().tolist())
