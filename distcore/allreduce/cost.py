"""What a schedule would cost on some hardware, from latencies and bandwidths alone.

A message of b bytes takes latency + b / bandwidth (Hockney, 1994). Links carry both directions at once,
messages on one link share its bandwidth, a step lasts as long as its slowest message, and additions are free.
"""

import math
from collections.abc import Sequence

import attrs
import numpy as np

from distcore.allreduce.algorithm import AllReduceAlgorithm, ScheduledAlgorithm
from distcore.allreduce.by_size import BySize
from distcore.allreduce.schedule import Collective, Kind, Round, Schedule
from distcore.allreduce.transports import Auto, Native, SharedThenNative
from distcore.comm.topology import Topology
from distcore.errors import ArgumentError


@attrs.frozen
class Wire:
    """A link: its latency in seconds, and its bandwidth in bytes a second each way."""

    latency: float
    bandwidth: float

    def __attrs_post_init__(self) -> None:
        if not (0 <= self.latency < math.inf and self.bandwidth > 0):
            raise ArgumentError(
                f"A link has a latency of {self.latency} s and a bandwidth of {self.bandwidth} B/s. "
                "Give a finite latency of 0 or more, and a bandwidth above 0."
            )


@attrs.frozen
class Hardware:
    """The links of equal hosts. The defaults are round figures for a GPU cluster, not measurements."""

    device: Wire = Wire(2e-6, 150e9)
    """From each device to the others of its host."""
    network: Wire = Wire(10e-6, 12.5e9)
    """From each host to the other hosts. Its devices share it."""
    cpu: Wire | None = Wire(5e-6, 16e9)
    """From each host's memory to its devices, which share it. None if the devices are CPUs."""


def schedule_of(
    algorithm: AllReduceAlgorithm, topology: Topology, elements: int | None = None, *, on_cpu: bool = False
) -> Schedule | None:
    """Return the steps that an algorithm takes for the first tensor, or None if it does not say."""
    if isinstance(algorithm, BySize):
        chosen = algorithm.algorithms[algorithm.range_of(elements)]
        return schedule_of(chosen, topology, elements, on_cpu=on_cpu)
    if isinstance(algorithm, Auto):
        algorithm = SharedThenNative() if on_cpu else Native()
    if isinstance(algorithm, Native):
        return Schedule(topology.size, 1, [Collective("all_reduce", [range(topology.size)])])
    return algorithm.schedule(topology) if isinstance(algorithm, ScheduledAlgorithm) else None


def estimate(
    schedule: Schedule, topology: Topology, hardware: Hardware, elements: int, item_size: int = 4
) -> float:
    """Return the modelled seconds for a tensor, whose padding to whole chunks travels too."""
    if schedule.devices != topology.size:
        raise ArgumentError(
            f"The schedule is for {schedule.devices} devices, but the topology has {topology.size}. "
            "Cost a schedule on the topology for which it was written."
        )
    hosts, chunk = np.array(topology.hosts), -(-elements // schedule.chunks) * item_size
    return math.fsum(
        _round_seconds(step, hosts, hardware, chunk * step.width)
        if isinstance(step, Round)
        else _collective_seconds(step, hosts, hardware, chunk * step.width)
        for step in schedule.steps
    )


def _round_seconds(step: Round, hosts: np.ndarray, hardware: Hardware, size: int) -> float:
    senders, receivers = hosts[step.sources], hosts[step.destinations]
    remote, cpu = senders != receivers, hardware.cpu if step.on_cpu else None
    # For each message, the summed latency of its links and the most time that one of them is busy.
    cards = np.maximum(_sharing(senders, remote), _sharing(receivers, remote))
    local = Wire(0, math.inf) if cpu else hardware.device
    latency = np.where(remote, hardware.network.latency, local.latency)
    busy = np.where(remote, cards * (size / hardware.network.bandwidth), size / local.bandwidth)
    if cpu:  # A term leaves its device on the way in, and a total enters its device on the way out.
        latency = latency + cpu.latency
        busy = np.maximum(busy, _sharing(senders if step.add else receivers) * (size / cpu.bandwidth))
    return float((latency + busy).max())


def _sharing(hosts: np.ndarray, counted: np.ndarray | None = None) -> np.ndarray:
    """Return, for each message, how many of the counted ones have the same host."""
    return np.bincount(hosts, counted)[hosts]


def _collective_seconds(step: Collective, hosts: np.ndarray, hardware: Hardware, size: int) -> float:
    """An engine goes host by host, so a group that spans hosts uses each one's card once each way."""
    spans = [np.unique(hosts[list(group)]) for group in step.groups]
    cards = np.zeros(hosts.max() + 1, int)
    for span in spans:
        cards[span] += len(span) > 1
    seconds = [0.0]
    for group, span in zip(step.groups, spans, strict=True):
        wires = [hardware.device] if len(span) < len(group) else []
        if len(span) > 1:
            wires.append(Wire(hardware.network.latency, hardware.network.bandwidth / cards[span].max()))
        if wires:
            seconds.append(_engine_seconds(step.kind, len(group), wires, size))
    return float(max(seconds))


def _engine_seconds(kind: Kind, members: int, wires: Sequence[Wire], size: int) -> float:
    """An engine pipelines its rings and trees, at the pace of their slowest link, and takes the faster."""
    latency = max(wire.latency for wire in wires)
    passage = size / min(wire.bandwidth for wire in wires)
    ring = (members - 1) * (latency + passage / members)
    tree = (members - 1).bit_length() * latency + passage
    if kind == "all_reduce":
        return 2 * min(ring, tree)
    return tree if kind == "broadcast" else ring
