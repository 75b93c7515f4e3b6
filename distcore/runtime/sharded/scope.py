"""The state of one device while it runs a manual function."""

import contextlib
from collections.abc import Iterator, Sequence

import attrs

from distcore.allreduce import Peers
from distcore.backend.sharding import RUNNING, Region
from distcore.cluster import Device
from distcore.comm.differentiable import differentiable
from distcore.comm.topology import Topology
from distcore.control.checks import Call, Description, Options
from distcore.control.checks.calls import RecordedCall
from distcore.errors import ShardingError
from distcore.runtime.sharded.variation import Variation
from distcore.sharding import Mesh, default_mesh, manual_axes
from distcore.tensors import Tensor
from distcore.variables import VarWrapper


class UnboundVariableError(Exception):
    """A manual function met a stacked variable that is not yet among its inputs."""


@attrs.define
class ManualScope:
    """What the collectives and stacked variables inside a manual function need to know."""

    region: Region
    devices: Sequence[Device]
    mesh: Mesh
    axes: tuple[str, ...]
    has_padding: bool
    slices: dict[VarWrapper, Tensor]
    """This device's slice of each stacked variable that is an input."""
    unbound: list[VarWrapper]
    """Collects those that are not, so that the function can be run again with them."""
    variation: Variation | None
    """Follows the axes along which values differ, if this trace is to tell that."""
    written: set[VarWrapper] = attrs.Factory(set)
    collective_axes: set[str] = attrs.Factory(set)
    """The axes along which the function has asked for a process group."""
    calls: list[Description] = attrs.Factory(list)
    """The collectives of a function that the framework records, and runs later."""

    def names(self, axis: str | Sequence[str] | None) -> tuple[str, ...]:
        """Return the axes that a collective's argument stands for."""
        return self.axes if axis is None else self.mesh.names_of(axis)

    def call(self, name: str, axis: str | Sequence[str] | None) -> tuple[Call, Options]:
        """Return the scope of a collective, and the options that say among whom it is."""
        names, peers = self.names(axis), self.peers(axis)
        recorded = peers.checker is None
        return RecordedCall(peers.ops, name, self.calls) if recorded else peers.call(name), (("axis", names),)

    def peers(self, axis: str | Sequence[str] | None) -> Peers:
        """Return the devices along some manual axes, by default all, with differentiable collectives."""
        names = self.names(axis)
        if automatic := [name for name in names if name not in self.axes]:
            raise ShardingError(
                f"Axis {automatic[0]!r} is not manual here; only {self.axes} are. Add it to rt.manual's axes."
            )
        self.collective_axes.update(names)
        # All groups run one program, so a schedule can follow their hosts only if they are laid out alike.
        layouts = {Topology.of(self.devices[i] for i in group) for group in self.mesh.groups(names)}
        peers = differentiable(self.region.peers(names))
        if len(layouts) == 1:
            return attrs.evolve(peers, topology=layouts.pop())
        return attrs.evolve(peers, topology=Topology.regular(1, peers.size), partly_shared=False)

    def slice_of(self, variable: VarWrapper) -> Tensor:
        if variable not in self.slices:
            self.unbound.append(variable)
            raise UnboundVariableError
        return self.slices[variable]

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        outer, RUNNING.scope = RUNNING.scope, self
        try:
            with default_mesh(self.mesh), manual_axes(*self.axes):
                yield
        finally:
            RUNNING.scope = outer


def current_scope() -> ManualScope | None:
    """Return the scope of the manual function that this thread is running, if any."""
    return RUNNING.scope


def check_automatic(action: str) -> None:
    """Refuse something that concerns whole tensors while one device's code is running."""
    if current_scope() is not None:
        raise ShardingError(
            f"{action} does not work inside rt.manual, which sees one device's shards. Do it outside, and "
            "pass the tensor as an argument."
        )
