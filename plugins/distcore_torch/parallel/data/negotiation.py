"""Gradient-ready negotiation, as in Horovod: how ranks agree on which gradients to average next.

Each rank offers its gradients in buckets, in the order in which backward makes them. After every offer the
ranks all-reduce a small table, and then average the gradients that are ready on all of them. So they run the
same collectives in the same order even if they used different parameters, and an unused or frozen parameter
holds up nothing. A rank's k-th table depends only on its first k offers and never on timing, so results
repeat from run to run.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from distcore import CommunicationError

# The table is combined by maximum. It has a column for each parameter, and a last one for the whole pass.
_WAITING, _CHANGED, _LAYOUT = range(3)
_RUNNING, _MORE, _FAILED = ((row, -1) for row in range(3))

DENSE = 1000
"""A sparse layout is its number of sparse dimensions, so a dense gradient on any rank wins."""


class Agreed(NamedTuple):
    """What all ranks learn from one table."""

    due: dict[int, int]
    """The layout of each gradient to average now, by position."""
    over: bool
    more: bool
    """Whether any rank asks for another pass."""


class Negotiation:
    """One rank's offers in one pass. `maximum` combines a table over the ranks."""

    def __init__(self, parameters: int, maximum: Callable[[np.ndarray], np.ndarray]) -> None:
        self._maximum = maximum
        self._table = np.zeros((3, parameters + 1), np.int32)
        self._table[_WAITING] = 1
        self._left = np.ones(parameters, bool)

    def add(self, layouts: Mapping[int, int], changed: Collection[int]) -> None:
        """Offer gradients, by position. One that has `changed` on no rank is never due."""
        positions = list(layouts)
        self._table[_WAITING, positions] = 0
        self._table[_LAYOUT, positions] = list(layouts.values())
        self._table[_CHANGED, [i for i in changed if i in layouts]] = 1

    def end(self, lost: Sequence[bool], more: bool) -> None:
        """Say that no other offer will come. A parameter that any rank has `lost` is never due."""
        self._table[_WAITING] = [*lost, False]
        self._table[_MORE] = more

    def fail(self, rank: int) -> None:
        """Make the next `combine` raise on all ranks."""
        self._table[_FAILED] = rank + 1

    def combine(self) -> Agreed:
        """All-reduce the table, and return what is ready on all ranks."""
        table = self._maximum(self._table)
        if table[_FAILED]:
            raise CommunicationError(
                f"backward() failed on rank {table[_FAILED] - 1}, so the gradients are not averaged. "
                "See that rank's error; to go on, clear the gradients on every rank."
            )
        due = np.flatnonzero(self._left & (table[_WAITING, :-1] == 0) & (table[_CHANGED, :-1] == 1))
        self._left[due] = False
        layouts = dict(zip(due.tolist(), table[_LAYOUT, due].tolist(), strict=True))
        return Agreed(layouts, not table[_RUNNING], bool(table[_MORE]))
