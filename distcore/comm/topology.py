"""Where the devices of an all-reduce are."""

from collections.abc import Iterable
from typing import TypeAlias

import attrs

from distcore.cluster import Device
from distcore.comm.packing import group_indices
from distcore.errors import ArgumentError

Groups: TypeAlias = tuple[tuple[int, ...], ...]
"""Disjoint sets of devices, each in the order of its members."""

MAX_DEVICES = 1 << 16


def renumbered(labels: Iterable[int]) -> tuple[int, ...]:
    numbers: dict[int, int] = {}
    return tuple(numbers.setdefault(label, len(numbers)) for label in labels)


def grouped(labels: Iterable[int]) -> Groups:
    return tuple(map(tuple, group_indices(labels).values()))


@attrs.frozen(cache_hash=True)
class Topology:
    """The host and the process of each device. Devices are numbered by their place in the all-reduce."""

    hosts: tuple[int, ...] = attrs.field(converter=renumbered)
    processes: tuple[int, ...] = attrs.field(converter=renumbered)

    def __attrs_post_init__(self) -> None:
        places = set(zip(self.processes, self.hosts, strict=False))
        if not 0 < len(self.hosts) == len(self.processes) or len(places) != len(set(self.processes)):
            raise ArgumentError(
                f"A topology got {len(self.hosts)} hosts and {len(self.processes)} processes. Give one of "
                "each for every device, and keep each process on one host."
            )

    @classmethod
    def regular(cls, hosts: int, devices_per_host: int, devices_per_process: int = 1) -> "Topology":
        """Return equal hosts, whose devices are numbered host by host."""
        counts, size = (hosts, devices_per_host, devices_per_process), hosts * devices_per_host
        if min(counts) < 1 or size > MAX_DEVICES or devices_per_host % devices_per_process:
            raise ArgumentError(
                f"There are {hosts} hosts of {devices_per_host} devices, {devices_per_process} to a process. "
                f"Give 1 to {MAX_DEVICES} devices in all, and a whole number of processes to each host."
            )
        return cls(
            [i // devices_per_host for i in range(size)], [i // devices_per_process for i in range(size)]
        )

    @classmethod
    def of(cls, devices: Iterable[Device]) -> "Topology":
        """Return the topology of some of a job's devices, in the order given."""
        listed = list(devices)
        return cls([device.host for device in listed], [device.rank for device in listed])

    @property
    def size(self) -> int:
        """The number of devices."""
        return len(self.hosts)

    @property
    def by_host(self) -> Groups:
        """The devices of each host."""
        return grouped(self.hosts)

    @property
    def by_process(self) -> Groups:
        """The devices of each process."""
        return grouped(self.processes)

    @property
    def workers(self) -> Groups:
        """The groups of a two-level all-reduce: hosts or, on one host, processes with several devices."""
        hosts, processes = self.by_host, self.by_process
        return processes if len(hosts) == 1 and len(processes) < self.size else hosts
