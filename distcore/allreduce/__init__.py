"""Collectives over a group of processes or devices, and the algorithms that reduce over one."""

from distcore.allreduce.algorithm import AllReduceAlgorithm
from distcore.allreduce.engine import Engine
from distcore.allreduce.group import Group, Peers
from distcore.allreduce.reduction import Reduction

__all__ = ["AllReduceAlgorithm", "Engine", "Group", "Peers", "Reduction"]
