"""Recursive halving and doubling."""

from collections.abc import Sequence

import attrs
import numpy as np

from distcore.allreduce.algorithms.common import BuiltIn, star
from distcore.allreduce.schedule import Round, Schedule
from distcore.comm.topology import Topology


@attrs.frozen
class HalvingDoubling(BuiltIn):
    """Partners ever further apart exchange halves (Thakur, Rabenseifner and Gropp, IJHPCA 2005).

    Each device sends 2 log2(n) messages, 2S(n - 1)/n bytes in all. If n is no power of two, the surplus
    devices hand their tensor to a neighbour and get the total back, in two more rounds of S bytes.
    """

    def _write(self, topology: Topology, turn: int) -> Schedule:
        # Worker by worker, so that the largest messages stay within one.
        members = [device for worker in topology.workers for device in worker]
        return Schedule(topology.size, *halving_rounds(members))


def halving_rounds(members: Sequence[int]) -> tuple[int, list[Round]]:
    """Return the number of chunks and the rounds of an all-reduce among the members."""
    levels = len(members).bit_length() - 1
    chunks = 1 << levels
    paired = 2 * (len(members) - chunks)
    teams = [members[i : i + 2] for i in range(0, paired, 2)] + [[member] for member in members[paired:]]
    devices, places = np.array([team[0] for team in teams]), np.arange(chunks)
    starts = np.zeros(chunks, int)
    halving, doubling = [], []
    for level in range(levels):
        width = chunks >> (level + 1)
        partners = devices[places ^ (1 << level)]
        starts = starts + (places >> level & 1) * width
        halving.append(Round(partners, devices, starts, width=width, add=True))
        doubling.append(Round(devices, partners, starts, width=width, add=False))
    fold, unfold = (star(teams, add=add, width=chunks) for add in (True, False))
    return chunks, fold + halving + doubling[::-1] + unfold
