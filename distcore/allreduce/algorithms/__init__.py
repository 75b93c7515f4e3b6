"""The built-in algorithms that are schedules. Costs are for n devices and a tensor of S bytes."""

from distcore.allreduce.algorithms.copying import CopyToDevice
from distcore.allreduce.algorithms.halving import HalvingDoubling
from distcore.allreduce.algorithms.hierarchical import HierarchicalCopy
from distcore.allreduce.algorithms.ring import Ring
from distcore.allreduce.algorithms.shuffle import Shuffle
from distcore.allreduce.algorithms.two_level import TwoLevel

__all__ = ["CopyToDevice", "HalvingDoubling", "HierarchicalCopy", "Ring", "Shuffle", "TwoLevel"]
