"""What the built-in algorithms share: the checks of their fields, and the star-shaped rounds."""

import operator
from abc import abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from distcore.allreduce.algorithm import ScheduledAlgorithm
from distcore.allreduce.schedule import Round, Schedule
from distcore.comm.topology import Groups, Topology
from distcore.errors import ArgumentError


class BuiltIn(ScheduledAlgorithm):
    """On one device every algorithm is valid and does nothing, so that a script runs there unchanged."""

    @abstractmethod
    def _write(self, topology: Topology, turn: int) -> Schedule:
        """Return the schedule for two devices or more."""

    def schedule(self, topology: Topology, turn: int = 0) -> Schedule:
        return Schedule(1, 1, ()) if topology.size == 1 else self._write(topology, turn)


def as_shards(shards: Any) -> int:
    """Convert a shard count."""
    if not isinstance(shards, int | np.integer) or shards < 1:
        raise ArgumentError(f"shards is {shards!r}. Give a whole number, 1 or more.")
    return int(shards)


def as_devices(devices: Iterable[int]) -> tuple[int, ...]:
    """Convert a list of device numbers."""
    try:
        numbers = tuple(map(operator.index, devices))
    except TypeError:
        numbers = ()
    if not numbers or min(numbers) < 0:
        raise ArgumentError(f"{devices!r:.200} is not a list of devices. Give their numbers, counted from 0.")
    return numbers


def as_groups(groups: Iterable[Iterable[int]]) -> Groups:
    """Convert the groups of a two-level algorithm, which must hold every device once."""
    converted = tuple(map(as_devices, groups)) if isinstance(groups, Iterable) else ()
    members = sorted(device for group in converted for device in group)
    if not members or members != list(range(len(members))):
        raise ArgumentError(f"The groups are {groups!r:.200}. Put every device, from 0 up, in exactly one.")
    return converted


def check_shards(shards: int, topology: Topology) -> None:
    """Refuse more shards than devices."""
    if shards > topology.size:
        raise ArgumentError(
            f"The all-reduce has {shards} shards but {topology.size} devices. Use at most {topology.size}."
        )


def lower_level(groups: Groups | None, topology: Topology) -> Groups:
    """Return the explicit groups, if any, or else the topology's workers."""
    if groups is None:
        return topology.workers
    if (count := sum(map(len, groups))) != topology.size:
        raise ArgumentError(
            f"The groups hold {count} devices, but the all-reduce has {topology.size}. "
            "Put every device in one group."
        )
    return groups


def starting_at(members: Sequence[int], place: int) -> tuple[int, ...]:
    """Return the members rotated left, so that the one at `place`, counted cyclically, comes first."""
    place %= len(members)
    return (*members[place:], *members[:place])


def star(groups: Sequence[Sequence[int]], *, add: bool, width: int = 1, on_cpu: bool = False) -> list[Round]:
    """Return rounds in which each group's first member adds up the others in order, or sends to each."""
    rounds = []
    for place in range(1, max(map(len, groups))):
        hubs, spokes = zip(*((group[0], group[place]) for group in groups if place < len(group)), strict=True)
        ends = (spokes, hubs) if add else (hubs, spokes)
        rounds.append(Round(*ends, [0] * len(hubs), width=width, add=add, on_cpu=on_cpu))
    return rounds


def through_first(members: Sequence[int], on_cpu: bool = False) -> list[Round]:
    """Return rounds in which the first member adds up the others and returns the total to each."""
    return star([members], add=True, on_cpu=on_cpu) + star([members], add=False, on_cpu=on_cpu)
