"""All-reduce algorithms, what is needed to write one, and the groups of devices that they run on."""

from distcore.allreduce.algorithm import AllReduceAlgorithm, ScheduledAlgorithm
from distcore.allreduce.algorithms import (
    CopyToDevice,
    HalvingDoubling,
    HierarchicalCopy,
    Ring,
    Shuffle,
    TwoLevel,
)
from distcore.allreduce.params import Selection, algorithm_from_params
from distcore.allreduce.reduction import Reduction
from distcore.allreduce.schedule import Collective, Round, Schedule
from distcore.allreduce.spec import SizeRange, parse_spec
from distcore.allreduce.verifier import verify
from distcore.comm.engine import Engine
from distcore.comm.group import Group, Peers
from distcore.comm.topology import Topology

__all__ = [
    "AllReduceAlgorithm",
    "Collective",
    "CopyToDevice",
    "Engine",
    "Group",
    "HalvingDoubling",
    "HierarchicalCopy",
    "Peers",
    "Reduction",
    "Ring",
    "Round",
    "Schedule",
    "ScheduledAlgorithm",
    "Selection",
    "Shuffle",
    "SizeRange",
    "Topology",
    "TwoLevel",
    "algorithm_from_params",
    "parse_spec",
    "verify",
]
