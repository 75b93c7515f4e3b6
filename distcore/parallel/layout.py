"""What a plan resolves to."""

import functools
from collections.abc import Mapping
from typing import Any

import attrs

from distcore.sharding import Mesh, ShardingSpec


@attrs.frozen
class Layout:
    """A plan applied to a model and to a set of devices."""

    mesh: Mesh
    batch_axes: tuple[str, ...]
    """The axes that split the rows of a batch."""
    specs: Mapping[str, ShardingSpec] = attrs.field(hash=False)
    """How each parameter and its optimizer state are stored, by `Parameter.path`. One entry per dimension."""
    roles: Mapping[str, str] = attrs.field(factory=dict, hash=False, kw_only=True)
    """The technique that each axis serves: "tensor", "fsdp" or "data". Along others, devices are copies."""
    settings: Mapping[str, Any] = attrs.field(factory=dict, hash=False, kw_only=True)
    """The value of each key that the plan gives, as its technique has read it."""

    @functools.cached_property
    def split_axes(self) -> frozenset[str]:
        """The axes, of more than one device, that split some parameter."""
        used = {axis for spec in set(self.specs.values()) for axis in spec.used_axes}
        return frozenset(axis for axis in used if self.mesh.axes[axis] > 1)

    @property
    def is_data_parallel(self) -> bool:
        """Whether every device has the whole model and rows of its own."""
        return self.mesh.axis_size(self.batch_axes) == self.mesh.size and not self.split_axes

    @property
    def reshard_after_forward(self) -> bool:
        """Whether the backward pass gathers weights again. If not, they are kept from the forward pass."""
        return self.settings.get("reshard_after_forward", True)

    def axes(self, role: str) -> tuple[str, ...]:
        """Return the axes that have a role, in the mesh's order."""
        return tuple(axis for axis in self.mesh.axis_names if self.roles.get(axis) == role)
