"""The plan, which is a mesh and the keys of the techniques that use it, and its TOML file."""

import json
import math
import os
import re
from collections.abc import Collection, Hashable, Mapping, Sequence
from types import MappingProxyType
from typing import Any

import attrs

from distcore.cluster import Device
from distcore.errors import PlanError, offer
from distcore.parallel import Layout, order
from distcore.parallel.keys import UNSPLIT, Key, PlanContext, check_name, error_context, misplaced
from distcore.parameters import Parameter
from distcore.reading import TomlReader, brief
from distcore.sharding import Mesh
from distcore.sharding.checks import as_int
from distcore.sharding.mesh import MAX_AXES, MAX_DEVICES

VERSION = 1

_READER = TomlReader(
    noun="plan",
    error=PlanError,
    max_bytes=1 << 20,
    if_empty="For data parallelism, write [mesh] and below it data = -1.",
    if_deep="Put patterns in quotes.",
    hints=(
        (r"""^[^"'=#]*[*?/][^"'=]*=""", 'Put the pattern in quotes, as in "*.mlp.up" = { out = "model" }.'),
        (r"""(=|=\s*\[|,)\s*([A-Za-z_]\w*|-)\s*([,\]}#]|$)""", 'Put names in quotes, as in out = "model".'),
    ),
)


@attrs.frozen(init=False, repr=False)
class Plan:
    """How to lay a model out, such as ``Plan(mesh={"model": 2}, rules={"*.mlp.up": {"out": "model"}})``.

    ``Plan()`` is data parallel. The order of the axes and of the rules counts.
    """

    _axes: tuple[tuple[str, int], ...]
    _settings: tuple[tuple[str, Hashable], ...]
    source: str | None = attrs.field(default=None, eq=False)
    """The file that the plan was read from."""

    def __init__(
        self,
        /,
        mesh: Mapping[str, int] | None = None,
        rules: Mapping[str, Any] | None = None,
        fsdp: str | None = None,
        batch: str | Sequence[str] | None = None,
        **keys: Any,
    ) -> None:
        known, given = _keys(), {"rules": rules, "fsdp": fsdp, "batch": batch, **keys}
        top_level = ("version", *(name for name, key in known.items() if not key.is_table))
        for name in (name for name in keys if name not in known):
            offered = offer(name, dict.fromkeys((*top_level, "mesh", *known)))
            raise PlanError(f"Unknown key {brief(name)}. {offered}{_table_for(keys[name])}")
        with error_context("mesh"):
            sizes = _read_mesh({"data": -1} if mesh is None else mesh, top_level)
        context, settings = PlanContext(tuple(sizes), top_level), {}
        for name, key in known.items():
            with error_context(None if key.is_table else name):
                if given.get(name) is not None and (value := key.read(given[name], context)) is not None:
                    settings[name] = value
        self.__attrs_init__(tuple(sizes.items()), tuple(settings.items()))

    @classmethod
    def from_file(cls, path: str | os.PathLike[str]) -> "Plan":
        """Read a plan from a TOML file. Errors, also those of `apply`, then name the file."""
        if not isinstance(path, str | os.PathLike):
            raise PlanError(f"Give the path of a plan file, not {brief(path)}.")
        source = os.fsdecode(path)
        with error_context(_shown(source)):
            document = _READER.read(source)
            # The version comes first, since a newer format may have keys that this one lacks.
            if (version := as_int(document.pop("version", VERSION), "version", 1)) > VERSION:
                raise PlanError(
                    f"The plan has version {version}, but this distcore reads only version {VERSION}. "
                    "Upgrade distcore."
                )
            plan = cls(**document)
        object.__setattr__(plan, "source", source)
        return plan

    def to_toml(self) -> str:
        """Return the text of a file that `from_file` reads as an equal plan."""
        return _as_toml(self._as_written())

    @property
    def mesh(self) -> Mapping[str, int]:
        """The size of each axis, in order; -1 takes the remaining devices. Read-only."""
        return MappingProxyType(dict(self._axes))

    @property
    def rules(self) -> Mapping[str, Any]:
        """Each pattern's rule, in order. Read-only."""
        return MappingProxyType(self._as_written().get("rules", {}))

    @property
    def fsdp(self) -> str | None:
        """The axis over which every large parameter is split as well."""
        return self._given.get("fsdp")

    @property
    def reshard_after_forward(self) -> bool:
        """Whether fsdp drops gathered weights after the forward pass, to gather them again when needed."""
        return self._given.get("reshard_after_forward", True)

    @property
    def batch(self) -> tuple[str, ...] | None:
        """The axes that split a batch, if the plan names them; see `batch_axes`."""
        return self._given.get("batch")

    @property
    def batch_axes(self) -> tuple[str, ...]:
        """The axes that split the rows of a batch, in the mesh's order. There may be none."""
        return order.batch_axes(self._given, tuple(self.mesh))

    @property
    def splits_model(self) -> bool:
        """Whether the plan may leave a device with only a part of a model."""
        return any(_keys()[name].splits_model for name in self._given)

    def mesh_over(self, devices: Sequence[Device] | int) -> Mesh:
        """Return the plan's mesh over all of ``devices``. A count stands for the ids 0, 1, 2 and so on."""
        with error_context(_shown(self.source)):
            if not isinstance(devices, Sequence):
                if (count := as_int(devices, "The number of devices", 1)) > MAX_DEVICES:
                    raise PlanError(f"A mesh has at most {MAX_DEVICES} devices, not {count}.")
                devices = [Device(number, rank=number, index=0) for number in range(count)]
            return Mesh.over(devices, dict(self._axes))

    def apply(self, parameters: Sequence[Parameter], devices: Sequence[Device] | int) -> Layout:
        """Return where each of a model's parameters is stored on ``devices``."""
        mesh = self.mesh_over(devices)
        with error_context(_shown(self.source)):
            return order.resolve(self._given, parameters, mesh)

    @property
    def _given(self) -> dict[str, Any]:
        return dict(self._settings)

    def _as_written(self) -> dict[str, Any]:
        return {"mesh": dict(self.mesh)} | {
            name: _keys()[name].write(value) for name, value in self._settings
        }

    def __repr__(self) -> str:
        return f"Plan({', '.join(f'{key}={value!r}' for key, value in self._as_written().items())})"


def _keys() -> dict[str, Key]:
    return {key.name: key for technique in order.TECHNIQUES for key in technique.keys}


def _read_mesh(mesh: Any, top_level: Collection[str]) -> dict[str, int]:
    """Return the size of each axis, of which one may be -1."""
    if not isinstance(mesh, Mapping) or not 1 <= len(mesh) <= MAX_AXES:
        raise PlanError(f"Give a table of 1 to {MAX_AXES} axes, such as data = -1, not {brief(mesh)}.")
    sizes = {}
    for name, size in mesh.items():
        check_name(name, "The name of an axis")
        if name == UNSPLIT:
            raise PlanError(f"No axis can be named {UNSPLIT!r}, which means unsplit. Choose another name.")
        # Axes may be named fsdp and batch, but then they have a size.
        if name == "version" or (name in top_level and isinstance(size, str | list | bool)):
            raise PlanError(f"{name} = {brief(size)} is not an axis. {misplaced(name)}")
        sizes[name] = size = as_int(size, f"The size of axis {name!r}")
        if size < 1 and size != -1:
            raise PlanError(f"Axis {name!r} has size {size}. Use 1 or more, or -1 for the remaining devices.")
    if len(rest := [name for name, size in sizes.items() if size == -1]) > 1:
        raise PlanError(f"Only one axis may have size -1, but {' and '.join(map(repr, rest))} do.")
    if abs(math.prod(sizes.values())) > MAX_DEVICES:
        raise PlanError(f"A mesh has at most {MAX_DEVICES} devices, but {brief(sizes)} has more.")
    return sizes


def _shown(source: str | None) -> str | None:
    return source if source is None or (source and source.isprintable()) else repr(source)


def _table_for(value: Any) -> str:
    """Return where an unknown top-level key belongs, to judge by its value."""
    if type(value) is int:
        return " An axis goes below [mesh]."
    is_rule = isinstance(value, list) or (isinstance(value, dict) and value.keys() & {"in", "out"})
    return " A rule goes below [rules]." if is_rule else ""


def _as_toml(document: Mapping[str, Any]) -> str:
    """Return plain values followed by tables of them as TOML."""
    tables = {key: value for key, value in document.items() if isinstance(value, dict)}
    blocks = [_toml_pairs({key: value for key, value in document.items() if key not in tables})]
    blocks += [[f"[{key}]", *_toml_pairs(table)] for key, table in tables.items()]
    return "\n\n".join("\n".join(lines) for lines in blocks if lines) + "\n"


def _toml_pairs(table: Mapping[str, Any]) -> list[str]:
    keys = (key if re.fullmatch(r"[A-Za-z0-9_-]+", key) else _toml_value(key) for key in table)
    return [f"{key} = {_toml_value(value)}" for key, value in zip(keys, table.values(), strict=True)]


def _toml_value(value: Any) -> str:
    if isinstance(value, dict):
        return f"{{ {', '.join(_toml_pairs(value))} }}" if value else "{}"
    # JSON and TOML spell integers, booleans, printable strings and lists of them alike.
    return json.dumps(value, ensure_ascii=False)
