"""Summing within groups of well-connected devices, and then between them."""

from collections.abc import Iterable

import attrs

from distcore.allreduce.algorithms.common import (
    BuiltIn,
    as_groups,
    lower_level,
    star,
    starting_at,
    through_first,
)
from distcore.allreduce.schedule import Schedule
from distcore.comm.topology import Groups, Topology
from distcore.errors import ArgumentError, offer

MACHINES = ("dgx1", "gcp_v100")
_GCP_V100_MAINS = ((0, 5), (2, 7), (5, 0), (7, 2))
"""The pairs that a direct link joins across the two halves of that machine."""


def _as_layout(layout: str | Iterable[Iterable[int]]) -> str | Groups:
    if not isinstance(layout, str):
        return as_groups(layout)
    if layout not in (names := ("workers", *MACHINES)):
        raise ArgumentError(f"Unknown layout {layout!r:.100} for a hierarchical copy. {offer(layout, names)}")
    return layout


@attrs.frozen
class HierarchicalCopy(BuiltIn):
    """A main device sums each group; the first of them adds those sums; the total returns the same way.

    Main devices change from tensor to tensor. With w groups of g, it takes 2(g + w - 2) rounds of S bytes.
    """

    layout: str | Groups = attrs.field(default="workers", converter=_as_layout)
    """The groups: the topology's "workers", the two halves of a "dgx1" or a "gcp_v100", or lists."""

    def turns(self, topology: Topology) -> int:
        return len(_GCP_V100_MAINS) if self.layout == "gcp_v100" else topology.size

    def _write(self, topology: Topology, turn: int) -> Schedule:
        groups = self._led_groups(topology, turn % self.turns(topology))
        mains = [group[0] for group in groups]
        return Schedule(
            topology.size, 1, star(groups, add=True) + through_first(mains) + star(groups, add=False)
        )

    def _led_groups(self, topology: Topology, turn: int) -> list[tuple[int, ...]]:
        """Return the groups, each starting at its main device. The one that forms the total is first."""
        size = topology.size
        if self.layout == "gcp_v100":
            if size != 8:
                raise ArgumentError(
                    f"A gcp_v100 machine has 8 devices, but the all-reduce has {size}. "
                    "Use dgx1 or hierarchical, which take any number."
                )
            return [
                starting_at(range(4) if main < 4 else range(4, 8), main) for main in _GCP_V100_MAINS[turn]
            ]
        if self.layout == "dgx1":
            groups: Groups = (tuple(range(size // 2)), tuple(range(size // 2, size)))
        else:
            groups = lower_level(None if isinstance(self.layout, str) else self.layout, topology)
        first, place = [(g, place) for g, group in enumerate(groups) for place in range(len(group))][turn]
        return [starting_at(group, place) for group in groups[first:] + groups[:first]]
