"""Topologies and algorithms to test, and a plain NumPy executor that shares no code with the verifier."""

import numpy as np

from distcore.allreduce.algorithms import CopyToDevice, HierarchicalCopy, Ring, Shuffle, TwoLevel
from distcore.allreduce.cost import schedule_of
from distcore.allreduce.schedule import Round, Schedule
from distcore.allreduce.spec import BUILT_IN, find_algorithm
from distcore.comm.topology import Topology


def scattered(size, seed=0):
    """Return unequal processes on unequal hosts, with their devices in no order."""
    rng = np.random.default_rng([seed, size])
    processes = rng.integers(max(size * 2 // 3, 1), size=size)
    return Topology(rng.integers(int(size**0.5) + 1, size=size)[processes].tolist(), processes.tolist())


def squarest(size):
    hosts = max(count for count in range(1, int(size**0.5) + 1) if size % count == 0)
    return Topology.regular(hosts, size // hosts)


def algorithms_for(topology):
    """Return every built-in algorithm that fits, with and without its options."""
    size, few = topology.size, min(topology.size, 3)
    thirds = [range(start, size, 3) for start in range(few)]
    named = [find_algorithm(name) for name in BUILT_IN if name != "gcp_v100" or size in (1, 8)]
    others = [
        CopyToDevice([size - 1, 0]),
        CopyToDevice(on_cpu=True),
        HierarchicalCopy(thirds),
        Ring(min(size, 2), range(min(map(len, topology.workers)))[::-1]),
        Shuffle(few),
        Shuffle(size),
        Shuffle(max(size - 1, 1)),
        Shuffle(size, on_cpu=True),
        TwoLevel("nccl/xring", few),
        TwoLevel("nccl/rechd", groups=thirds),
        TwoLevel("pscpu/pscpu", groups=thirds),
    ]
    return list(dict.fromkeys(named + others))


def schedule_for(algorithm, topology, turn=0):
    return (
        algorithm.schedule(topology, turn)
        if hasattr(algorithm, "turns")
        else schedule_of(algorithm, topology)
    )


def lowered(schedule):
    """Return the schedule with transfers in place of its collectives."""
    rounds = [[step] if isinstance(step, Round) else step.as_rounds() for step in schedule.steps]
    return Schedule(schedule.devices, schedule.chunks, [each for step in rounds for each in step])


def execute(schedule, inputs):
    """Run a schedule on an array indexed by device and chunk."""
    held = inputs.copy()
    for step in lowered(schedule).steps:
        before = held.copy()
        for source, destination, start in step.transfers():
            chunks = slice(start, start + step.width)
            held[destination, chunks] = before[source, chunks] + (
                before[destination, chunks] if step.add else 0
            )
    return held
