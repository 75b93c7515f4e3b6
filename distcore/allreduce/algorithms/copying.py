"""Summing each tensor in one place."""

import attrs

from distcore.allreduce.algorithms.common import BuiltIn, as_devices, starting_at, through_first
from distcore.allreduce.schedule import Schedule
from distcore.comm.topology import Topology
from distcore.errors import ArgumentError


@attrs.frozen
class CopyToDevice(BuiltIn):
    """Every device sends tensor i to reducer i, counted cyclically, which returns the sum.

    This is a parameter server (Li et al., OSDI 2014). The reducer handles 2(n - 1) messages of S bytes.
    """

    reducers: tuple[int, ...] | None = attrs.field(
        default=None, converter=attrs.converters.optional(as_devices)
    )
    """By default all devices take turns or, with `on_cpu`, device 0 is the only one."""
    on_cpu: bool = attrs.field(default=False, kw_only=True)
    """Whether the CPU of the reducer's process does the work."""

    def turns(self, topology: Topology) -> int:
        return len(self._reducers(topology))

    def _reducers(self, topology: Topology) -> tuple[int, ...]:
        return self.reducers or tuple(range(1 if self.on_cpu else topology.size))

    def _write(self, topology: Topology, turn: int) -> Schedule:
        reducers, size = self._reducers(topology), topology.size
        if max(reducers) >= size:
            raise ArgumentError(
                f"Device {max(reducers)} is a reducer, but the all-reduce has {size} devices. "
                f"Choose reducers from 0 to {size - 1}."
            )
        members = starting_at(range(size), reducers[turn % len(reducers)])
        return Schedule(size, 1, through_first(members, self.on_cpu))
