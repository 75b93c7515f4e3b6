"""The plan: a mesh, and rules that say how a model's parameters are split over it."""

import os
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any

import attrs

from distcore.cluster import Device
from distcore.errors import PlanError, offer
from distcore.plans import toml
from distcore.plans.parameters import Layout, Parameter
from distcore.plans.resolution import resolve
from distcore.plans.rules import (
    SETTINGS,
    Rule,
    blaming,
    checked_axes,
    checked_mesh,
    checked_rules,
    written_axes,
)
from distcore.reading import brief
from distcore.sharding import Mesh
from distcore.sharding.checks import as_int
from distcore.sharding.mesh import MAX_DEVICES

VERSION = 1
_KEYS = (*SETTINGS, "mesh", "rules")


@attrs.frozen(init=False, repr=False)
class Plan:
    """How to lay a model out, such as ``Plan(mesh={"model": 2}, rules={"*.mlp.up": {"out": "model"}})``.

    ``Plan()`` is data parallel. The order of the axes and of the rules counts.
    """

    _axes: tuple[tuple[str, int], ...]
    _rules: tuple[Rule, ...]
    fsdp: str | None
    """The axis over which every large parameter is split as well."""
    batch: tuple[str, ...] | None
    """The axes that split a batch, if the plan names them; see `batch_axes`."""
    source: str | None = attrs.field(default=None, eq=False)
    """The file that the plan was read from."""

    def __init__(
        self,
        mesh: Mapping[str, int] | None = None,
        rules: Mapping[str, Any] | None = None,
        fsdp: str | None = None,
        batch: str | Sequence[str] | None = None,
    ) -> None:
        with blaming("mesh"):
            sizes = checked_mesh({"data": -1} if mesh is None else mesh)
        with blaming("fsdp"):
            if isinstance(fsdp, list | tuple):
                raise PlanError(f"Name one axis, not {brief(fsdp)}. Use one of: {', '.join(sizes)}.")
            if fsdp is not None:
                checked_axes(fsdp, sizes)
        with blaming("batch"):
            named = None if batch is None else checked_axes(batch, sizes)
        ordered = named and tuple(axis for axis in sizes if axis in named)
        checked = checked_rules({} if rules is None else rules, sizes)
        self.__attrs_init__(tuple(sizes.items()), checked, fsdp, ordered)

    @classmethod
    def from_file(cls, path: str | os.PathLike[str]) -> "Plan":
        """Read a plan from a TOML file. Errors, also those of `apply`, then name the file."""
        if not isinstance(path, str | os.PathLike):
            raise PlanError(f"Give the path of a plan file, not {brief(path)}.")
        source = os.fsdecode(path)
        with blaming(_shown(source)):
            document = toml.read(source)
            # The version comes first, since a newer format may have keys that this one lacks.
            if (version := as_int(document.pop("version", VERSION), "version", 1)) > VERSION:
                raise PlanError(
                    f"The plan has version {version}, but this distcore reads only version {VERSION}. "
                    "Upgrade distcore."
                )
            for key, value in document.items():
                if key not in _KEYS:
                    raise PlanError(f"Unknown key {brief(key)}. {offer(key, _KEYS)}{_home_of(value)}")
            plan = cls(**document)
        object.__setattr__(plan, "source", source)
        return plan

    def to_toml(self) -> str:
        """Return the text of a file that `from_file` reads as an equal plan."""
        return toml.write(self._as_written())

    @property
    def mesh(self) -> Mapping[str, int]:
        """The size of each axis, in order; -1 takes the remaining devices. Read-only."""
        return MappingProxyType(dict(self._axes))

    @property
    def rules(self) -> Mapping[str, Any]:
        """Each pattern's rule, in order. Read-only."""
        return MappingProxyType({rule.pattern: rule.as_written() for rule in self._rules})

    @property
    def batch_axes(self) -> tuple[str, ...]:
        """The axes that split the rows of a batch, in the mesh's order. There may be none."""
        if self.batch is not None:
            return self.batch
        ruled = {axis for rule in self._rules for axis in rule.axes}
        free = tuple(axis for axis in self.mesh if axis not in ruled)
        if "data" not in self.mesh:
            return free
        return tuple(axis for axis in self.mesh if axis == "data" or (axis == self.fsdp and axis in free))

    def mesh_over(self, devices: Sequence[Device] | int) -> Mesh:
        """Return the plan's mesh over all of ``devices``. A count stands for the ids 0, 1, 2 and so on."""
        with blaming(_shown(self.source)):
            if not isinstance(devices, Sequence):
                if (count := as_int(devices, "The number of devices", 1)) > MAX_DEVICES:
                    raise PlanError(f"A mesh has at most {MAX_DEVICES} devices, not {count}.")
                devices = [Device(number, rank=number, index=0) for number in range(count)]
            return Mesh.over(devices, dict(self._axes))

    def apply(self, parameters: Sequence[Parameter], devices: Sequence[Device] | int) -> Layout:
        """Return where each of a model's parameters is stored on ``devices``."""
        mesh, batch_axes = self.mesh_over(devices), self.batch_axes
        with blaming(_shown(self.source)):
            return Layout(mesh, batch_axes, resolve(self._rules, self.fsdp, parameters, mesh, batch_axes))

    def _as_written(self) -> dict[str, Any]:
        batch = None if self.batch is None else written_axes(self.batch)
        parts = {
            "mesh": dict(self.mesh),
            "rules": dict(self.rules) or None,
            "fsdp": self.fsdp,
            "batch": batch,
        }
        return {key: value for key, value in parts.items() if value is not None}

    def __repr__(self) -> str:
        return f"Plan({', '.join(f'{key}={value!r}' for key, value in self._as_written().items())})"


def _shown(source: str | None) -> str | None:
    return source if source is None or (source and source.isprintable()) else repr(source)


def _home_of(value: Any) -> str:
    """Return where an unknown top-level key belongs, to judge by its value."""
    if isinstance(value, int):
        return " An axis goes below [mesh]."
    is_rule = isinstance(value, list) or (isinstance(value, dict) and value.keys() & {"in", "out"})
    return " A rule goes below [rules]." if is_rule else ""
