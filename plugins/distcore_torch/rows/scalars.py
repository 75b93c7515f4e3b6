"""Checking that the floats that meet a batch, and an optimizer's settings, are the same on every rank.

One rank may run a line alone, so noting a number never communicates. A checksum travels with the next
exchange, and only ranks that have run a line equally often since the last one must agree on its numbers.
"""

import collections
import json
import os
from collections.abc import Iterable
from typing import Any

import numpy as np
import xxhash

from distcore import ArgumentError, DriftError
from distcore.allreduce import Peers

FLOATS = (float, np.float16, np.float32, np.float64)
_TOLERANCE = 1e-5
_MOST_KEPT = 4096
"""Of one line's numbers."""
_DIFFERS = (
    "A number that is used with a batch at {line} differs between the ranks: {values}. Draw it from a "
    "generator that all ranks seed alike, or pass it through rt.broadcast. If it is meant to differ, use it "
    "inside rt.per_rank()."
)
_SETTINGS_DIFFER = (
    "The optimizer that steps at {line} has a setting in its param_groups, such as the learning rate, that "
    "differs between the ranks: {values}. Step the scheduler on every rank, and give it the same values."
)


class Scalars:
    """What one group of ranks has yet to compare."""

    def __init__(self) -> None:
        self._counts: collections.Counter[tuple[str, str]] = collections.Counter()
        self._values: dict[tuple[str, str], list[float]] = collections.defaultdict(list)

    def add(self, line: str, values: Iterable[Any], optimizer: str) -> None:
        """`optimizer` tells apart those that step on one line, and is empty for numbers that meet a batch."""
        key = os.path.basename(line), optimizer  # Hosts may keep the program in different folders.
        self._counts[key] += 1
        self._values[key] += map(float, values)
        del self._values[key][:-_MOST_KEPT]

    def take(self) -> list[Any]:
        """Return the notes as JSON, and forget them."""
        notes = [[*key, count, self._values.pop(key)] for key, count in sorted(self._counts.items())]
        self._counts.clear()
        return notes


def checksum(notes: list[Any]) -> int:
    """Return 64 bits that depend on the notes, or 0 if there are none."""
    return xxhash.xxh3_64_intdigest(json.dumps(notes).encode()) if notes else 0


def compare(peers: Peers, notes: list[Any]) -> None:
    """Raise on all peers if two that ran a line equally often had other numbers, apart from rounding."""
    first: dict[Any, list[float]] = {}
    for theirs in peers.poll("comparing the numbers of a step", notes):
        for line, optimizer, count, values in theirs:
            known = first.setdefault((line, optimizer, count, len(values)), values)
            if not (same := np.isclose(known, values, _TOLERANCE, 0, equal_nan=True)).all():
                kind, problem = (DriftError, _SETTINGS_DIFFER) if optimizer else (ArgumentError, _DIFFERS)
                place = same.argmin()
                raise kind(problem.format(line=line, values=f"{known[place]:g} and {values[place]:g}"))
