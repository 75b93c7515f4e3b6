"""The strings in which TensorFlow's DTensor writes meshes and layouts."""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import attrs

from distcore.errors import ShardingError
from distcore.reading import brief
from distcore.sharding.mesh import Mesh
from distcore.sharding.spec import ShardingSpec

MAX_CHARACTERS = 1 << 24

_UNSHARDED = "unsharded"
_RESERVED = (_UNSHARDED, "match", "any")
_XLA_SPMD = "use_xla_spmd"
_DEVICE = re.compile(
    r"(?:/job:([\w.-]+))?(?:/replica:(\d{1,9}))?(?:/task:(\d{1,9}))?/device:([A-Z_]+):(\d{1,9})", re.ASCII
)
_LAYOUT = re.compile(r"(sharding_specs|maximal):(\S*) mesh:(\S+)")


class _DeviceName(NamedTuple):
    job: str
    replica: int
    task: int
    type: str
    number: int


def _parse_device(device: str) -> _DeviceName:
    match = _DEVICE.fullmatch(device) if isinstance(device, str) else None
    if match is None:
        raise ShardingError(f"{brief(device)} is not a device name like '/job:worker/task:0/device:CPU:0'.")
    job, replica, task, kind, number = match.groups()
    return _DeviceName(job or "localhost", int(replica or 0), int(task or 0), kind, int(number))


@attrs.frozen(kw_only=True)
class DTensorMesh:
    """Everything in a DTensor mesh string, which ``str`` gives back.

    A single-device mesh sets only ``single_device``, and the empty mesh sets nothing.
    """

    name: str = ""
    axes: tuple[tuple[str, int], ...] = attrs.field(default=(), converter=tuple[Any, ...])
    global_ids: tuple[int, ...] = attrs.field(default=(), converter=tuple[Any, ...])
    local_ids: tuple[int, ...] = attrs.field(default=(), converter=tuple[Any, ...])
    local_devices: tuple[str, ...] = attrs.field(default=(), converter=tuple[Any, ...])
    global_devices: tuple[str, ...] = attrs.field(default=(), converter=tuple[Any, ...])
    use_xla_spmd: bool = False
    single_device: str = ""

    def __attrs_post_init__(self) -> None:
        if self.axes and not self.single_device:
            self._check_names()
            self._check_ids()
            self._check_devices()
        elif any(attrs.astuple(self, filter=attrs.filters.exclude("single_device"))):
            raise ShardingError("A DTensor mesh has axes, or only a single device, or nothing at all.")
        elif self.single_device:
            _parse_device(self.single_device)

    @classmethod
    def parse(cls, text: str) -> "DTensorMesh":
        """Read a mesh string in any of its forms."""
        _check_text(text)
        if text == "empty_mesh":
            return cls()
        if "|" not in text:
            _parse_device(text)
            return cls(single_device=text)
        name, axes_text, *rest = text.split("|", 7)
        axes = [_parse_axis(entry) for entry in axes_text.split(",")]
        if len(rest) == 1 and rest[0].startswith("*"):
            ids = Mesh(dict(axes)).device_ids
            devices = [f"/job:localhost/task:0/device:{rest[0][1:]}:{number}" for number in ids]
            return cls(name=name, axes=axes, global_ids=ids, local_ids=ids, local_devices=devices)
        use_xla_spmd = rest[-1:] == [_XLA_SPMD]
        lists = [field.split(",") if field else [] for field in (rest[:-1] if use_xla_spmd else rest)]
        if len(lists) not in (3, 4):
            raise ShardingError(
                f"{brief(text)} is not a DTensor mesh. Write 'name|axes|global ids|local ids|local devices', "
                f"then optionally '|global devices' and '|{_XLA_SPMD}'; or 'name|axes|*CPU'."
            )
        return cls(
            name=name,
            axes=axes,
            global_ids=map(_parse_number, lists[0]),
            local_ids=map(_parse_number, lists[1]),
            local_devices=lists[2],
            global_devices=lists[3] if len(lists) == 4 else (),
            use_xla_spmd=use_xla_spmd,
        )

    @classmethod
    def from_mesh(
        cls,
        mesh: Mesh,
        device_names: Mapping[int, str] | None = None,
        *,
        local: Collection[int] | None = None,
        use_xla_spmd: bool = False,
    ) -> "DTensorMesh":
        """Describe ``mesh`` as seen by a process that owns the device ids in ``local`` (default: all).

        ``device_names`` gives TensorFlow's name for each id; by default id i is device i of one local task.
        DTensor's ids must be consecutive, so they are positions in the mesh; the names give the devices.
        """
        if device_names is None:
            prefix = f"/job:localhost/replica:0/task:0/device:{(mesh.device_type or 'cpu').upper()}"
            device_names = {device: f"{prefix}:{device}" for device in mesh.device_ids}
        if missing := [device for device in mesh.device_ids if device not in device_names]:
            raise ShardingError(f"device_names has no name for the devices {brief(missing)} of {mesh!r}.")
        names = [device_names[device] for device in mesh.device_ids]
        owned = set(mesh.device_ids if local is None else local)
        positions = [position for position, device in enumerate(mesh.device_ids) if device in owned]
        return cls(
            name=mesh.name,
            axes=mesh.axes.items(),
            global_ids=range(mesh.size),
            local_ids=positions,
            local_devices=[names[position] for position in positions],
            global_devices=names if len(positions) < mesh.size else (),
            use_xla_spmd=use_xla_spmd,
        )

    def to_mesh(
        self, device_names: Mapping[int, str] | None = None, *, device_type: str | None = None
    ) -> Mesh:
        """Return the mesh, with each device under the id that ``device_names`` gives its name.

        Without ``device_names``, the devices of one task keep their numbers, and those of several tasks get
        the global ids in order of task and number. If the string does not name every device, the global
        ids are used. A single device gives one axis, named ``device``.
        """
        if not self.axes and not self.single_device:
            raise ShardingError("The empty DTensor mesh has no devices, so no Mesh stands for it.")
        axes, global_ids = dict(self.axes) or {"device": 1}, self.global_ids or (0,)
        places = [_parse_device(device) for device in self._device_order()]
        ids: Sequence[int]
        if len(set(places)) < len(global_ids):
            ids = global_ids
        elif device_names is not None:
            id_of = {_parse_device(name): device for device, name in device_names.items()}
            if missing := [name for name in self._device_order() if _parse_device(name) not in id_of]:
                raise ShardingError(f"device_names has no id for the devices {brief(missing)}.")
            ids = [id_of[place] for place in places]
        elif len({place[:3] for place in places}) == 1:
            ids = [place.number for place in places]
        else:
            id_of = dict(zip(sorted(places), global_ids, strict=True))
            ids = [id_of[place] for place in places]
        return Mesh(axes, ids, name=self.name, device_type=device_type)

    def _device_order(self) -> Sequence[str]:
        """Return the names of the devices that the string knows, in the order of the mesh."""
        if self.single_device:
            return [self.single_device]
        local = sorted(zip(self.local_ids, self.local_devices, strict=True))
        return self.global_devices or [device for _, device in local]

    def _check_names(self) -> None:
        names = [name for name, _ in self.axes]
        if re.search(r"[|\s]", self.name) or not self.name.isprintable():
            raise ShardingError(f"DTensor cannot name a mesh {brief(self.name)}. Leave out spaces and '|'.")
        for name in Mesh(dict(self.axes)).names_of(names):
            if name in _RESERVED or re.search(r"[|,=:\s]", name) or not name.isprintable():
                raise ShardingError(
                    f"DTensor cannot name an axis {brief(name)}. Avoid spaces, the characters '|,=:' and the "
                    f"words {', '.join(_RESERVED)}."
                )

    def _check_ids(self) -> None:
        size = Mesh(dict(self.axes)).size
        first = self.global_ids[0] if self.global_ids else 0
        if self.global_ids != tuple(range(first, first + size)):
            raise ShardingError(
                f"A DTensor mesh of {dict(self.axes)} needs {size} consecutive global ids, not "
                f"{brief(self.global_ids)}. For another order, permute the devices."
            )
        if len(set(self.local_ids) & set(self.global_ids)) != len(self.local_ids):
            raise ShardingError(f"The local ids {brief(self.local_ids)} must be distinct global ids.")
        if self.local_ids and size % len(self.local_ids):
            raise ShardingError(
                f"DTensor needs every process to own equally many of a mesh's {size} devices, which "
                f"{len(self.local_ids)} local ones do not allow."
            )

    def _check_devices(self) -> None:
        if len(self.local_devices) != len(self.local_ids):
            raise ShardingError(
                f"Each local id needs one device, but there are {len(self.local_ids)} ids and "
                f"{len(self.local_devices)} devices."
            )
        if len(self.global_devices) not in (0, len(self.global_ids)):
            raise ShardingError(
                f"List all {len(self.global_ids)} global devices or none, not {len(self.global_devices)}."
            )
        local = set(map(_parse_device, self.local_devices))
        types = {place.type for place in (*local, *map(_parse_device, self.global_devices))}
        if len(types) > 1:
            raise ShardingError(f"A DTensor mesh has devices of one type, not {brief(sorted(types))}.")
        if len(local) < len(self.local_devices) and (len(local), types) != (1, {"CPU"}):
            raise ShardingError(
                f"The local devices {brief(self.local_devices)} must be distinct, unless all are one CPU."
            )

    def __str__(self) -> str:
        if not self.axes:
            return self.single_device or "empty_mesh"
        lists: list[Sequence[object]] = [[f"{name}={size}" for name, size in self.axes]]
        lists += [self.global_ids, self.local_ids, self.local_devices]
        if self.global_devices:
            lists.append(self.global_devices)
        if self.use_xla_spmd:
            lists.append([_XLA_SPMD])
        return "|".join([self.name, *(",".join(map(str, entries)) for entries in lists)])


@attrs.frozen
class DTensorLayout:
    """Everything in a DTensor layout string, which ``str`` gives back. ``None`` is an unsharded dimension.

    On a single-device mesh it is a device layout, and on the empty mesh the empty layout.
    """

    mesh: DTensorMesh = attrs.field(factory=DTensorMesh)
    dims: tuple[str | None, ...] = attrs.field(default=(), converter=tuple[Any, ...])

    def __attrs_post_init__(self) -> None:
        if not all(entry is None or isinstance(entry, str) for entry in self.dims):
            raise ShardingError(
                f"A DTensor layout has at most one axis per dimension, so it cannot hold {brief(self.dims)}. "
                "Reshape the dimension into one per axis."
            )
        if self.mesh.axes:
            ShardingSpec(Mesh(dict(self.mesh.axes)), self.dims)  # Refuses unknown and repeated axes.
        elif self.dims:
            raise ShardingError(f"A layout on the mesh {self.mesh} has no entries, not {brief(self.dims)}.")

    @classmethod
    def parse(cls, text: str) -> "DTensorLayout":
        """Read a layout string in any of its forms."""
        _check_text(text)
        if text == "empty_layout":
            return cls()
        if match := _LAYOUT.fullmatch(text):
            kind, entries, mesh = match[1], match[2], DTensorMesh.parse(match[3])
            if (kind, entries) == ("maximal", "true,") and mesh.single_device:
                return cls(mesh)
            *dims, tail = entries.split(",")
            if kind == "sharding_specs" and not tail and mesh.axes:
                return cls(mesh, [None if entry == _UNSHARDED else entry for entry in dims])
        raise ShardingError(
            f"{brief(text)} is not a DTensor layout. Write 'sharding_specs:x,unsharded, mesh:MESH', with a "
            "comma after every entry, or 'maximal:true, mesh:DEVICE'."
        )

    @classmethod
    def from_spec(cls, spec: ShardingSpec, mesh: DTensorMesh | None = None) -> "DTensorLayout":
        """Convert a spec that has one entry per dimension. ``mesh`` describes its mesh to DTensor."""
        mesh = DTensorMesh.from_mesh(spec.mesh) if mesh is None else mesh
        if mesh.axes != tuple(spec.mesh.axes.items()):
            raise ShardingError(f"The DTensor mesh has axes {dict(mesh.axes)}, unlike {spec.mesh!r}.")
        return cls(mesh, spec.dims)

    def to_spec(
        self, device_names: Mapping[int, str] | None = None, *, device_type: str | None = None
    ) -> ShardingSpec:
        """Return the spec. The arguments are those of :meth:`DTensorMesh.to_mesh`."""
        return ShardingSpec(self.mesh.to_mesh(device_names, device_type=device_type), self.dims)

    def __str__(self) -> str:
        if self.mesh.axes:
            entries = "".join(f"{entry or _UNSHARDED}," for entry in self.dims)
            return f"sharding_specs:{entries} mesh:{self.mesh}"
        return f"maximal:true, mesh:{self.mesh}" if self.mesh.single_device else "empty_layout"


def _check_text(text: str) -> None:
    if not isinstance(text, str) or len(text) > MAX_CHARACTERS:
        raise ShardingError(f"Expected a string of at most {MAX_CHARACTERS} characters, not {brief(text)}.")


def _parse_axis(text: str) -> tuple[str, int]:
    name, equals, size = text.partition("=")
    if not equals:
        raise ShardingError(f"An axis of a DTensor mesh is written 'name=size', not {brief(text)}.")
    return name, _parse_number(size)


def _parse_number(text: str) -> int:
    if not (text.isascii() and text.isdigit() and len(text) <= 9):
        raise ShardingError(f"Expected a number of up to 9 digits in a DTensor mesh, not {brief(text)}.")
    return int(text)
