"""Checking that the numbers that meet a batch, and an optimizer's settings, are the same on every rank.

One rank may run a line alone, so noting a number never communicates. A checksum travels with the next
exchange. Ranks that have run a line equally often since the last one must agree on its numbers, and one that
has run it less often must have used no others.
"""

import collections
import json
import math
import os
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

import numpy as np
import xxhash

from distcore import ArgumentError, DriftError
from distcore.allreduce import Peers
from distcore.backend import calling_line

FLOATS = (float, np.float16, np.float32, np.float64)
INTEGERS = (int, *dict.fromkeys(np.dtype(code).type for code in np.typecodes["AllInteger"]))
HISTORIES = "~"
"""Stands for the line of those numbers that are histories. It sorts last, since other errors say more."""
GENERATORS = "!"
"""Stands for the line of digests of PyTorch's generator. It sorts first, since it causes others."""
_TOLERANCE = 1e-5
_MOST_KEPT = 4096
"""Of one line's numbers."""
_DIFFERS = (
    "A number that is used with a batch at {line} differs between the ranks: {values}. Draw it from a "
    "generator that all ranks seed alike, or pass it through rt.broadcast. If it is meant to differ, use it "
    "inside rt.per_rank()."
)
_HISTORIES_DIFFER = (
    "The ranks have applied different operations to a batch before {line}, as when a branch or the length of "
    "a loop, in the model or around it, depends on the rank, on a flag that differs or on a generator of "
    "your own. Give all ranks the same value, as by a seed or rt.broadcast. If they are meant to differ, "
    "work inside rt.per_rank()."
)
_GENERATORS_DIFFER = (
    "Only some ranks drew from PyTorch's generator between sharding a batch and calling the model, so the "
    "model's own draws differ between them. Make that draw on every rank, or give it a torch.Generator."
)
_SETTINGS_DIFFER = (
    "The optimizer that steps at {line} has a setting in its param_groups, such as the learning rate, that "
    "differs between the ranks: {values}. Step the scheduler on every rank, and give it the same values."
)


class Kept:
    """The numbers that one line had in a watched call, with None for those that depend on its sizes."""

    def __init__(self, count: int, values: list[Any]) -> None:
        self.count, self.values = count, values
        self.checksum = checksum([count, values])

    def in_common_with(self, other: "Kept") -> "Kept":
        pairs = zip(self.values, other.values, strict=True)
        return Kept(self.count, [ours if ours == theirs else None for ours, theirs in pairs])


Remembered: TypeAlias = Mapping[tuple[str, str], Kept]


def in_common(first: Remembered, second: Remembered) -> Remembered:
    """Return the numbers that two calls with different sizes have both used."""
    return {
        key: kept.in_common_with(second[key])
        for key, kept in first.items()
        if key in second and len(kept.values) == len(second[key].values)
    }


class Scalars:
    """What one group of ranks has yet to compare."""

    def __init__(self) -> None:
        self._counts: collections.Counter[tuple[str, str]] = collections.Counter()
        self._values: dict[tuple[str, str], list[Any]] = collections.defaultdict(list)

    def add(self, line: str, values: Iterable[float], optimizer: str) -> None:
        """`optimizer` tells apart those that step on one line, and is empty for numbers that meet a batch."""
        key = os.path.basename(line), optimizer  # Hosts may keep the program in different folders.
        self._counts[key] += 1
        self._values[key] += values
        del self._values[key][:-_MOST_KEPT]

    def repeat(self, numbers: Remembered) -> None:
        """Add those of a watched call. Only their checksums are read, unless ranks differ."""
        for key, kept in numbers.items():
            self._counts[key] += kept.count
            self._values[key].append(kept)
            del self._values[key][:-_MOST_KEPT]

    def remember(self) -> Remembered:
        """Return the notes for `repeat`."""
        return {key: Kept(count, _spelled_out(self._values[key])) for key, count in self._counts.items()}

    def notes(self) -> list[Any]:
        """Return the notes for `checksum` and `compare`."""
        return [[*key, count, self._values[key]] for key, count in sorted(self._counts.items())]

    def take(self) -> list[Any]:
        """Return the notes, and forget them."""
        notes = self.notes()
        self._counts.clear()
        self._values.clear()
        return notes


def checksum(notes: list[Any]) -> int:
    """Return 64 bits that depend on the notes, or 0 if there are none."""
    text = json.dumps(notes, default=lambda kept: kept.checksum)
    return xxhash.xxh3_64_intdigest(text.encode()) if notes else 0


def _spelled_out(values: list[Any]) -> list[Any]:
    return [number for each in values for number in (each.values if type(each) is Kept else [each])][
        -_MOST_KEPT:
    ]


def compare(peers: Peers, notes: list[Any]) -> None:
    """Raise on all peers if two had other numbers on a line, apart from rounding."""
    runs: dict[Any, list[tuple[int, list[float]]]] = collections.defaultdict(list)
    ours = [[*note, _spelled_out(values)] for *note, values in notes]
    for theirs in peers.poll("comparing the numbers of a step", ours):
        for line, optimizer, count, values in theirs:
            runs[line, optimizer].append((count, values))
    for (line, optimizer), ranks in sorted(runs.items()):
        most, known = max(ranks, key=lambda each: each[0])
        for count, values in ranks:
            if pair := _difference(known, values, (count, len(values)) == (most, len(known))):
                if line == GENERATORS:
                    raise ArgumentError(_GENERATORS_DIFFER)
                if line == HISTORIES:
                    raise ArgumentError(_HISTORIES_DIFFER.format(line=calling_line()))
                kind, problem = (DriftError, _SETTINGS_DIFFER) if optimizer else (ArgumentError, _DIFFERS)
                shown = (f"{each:g}" if isinstance(each, float) else str(each) for each in pair)
                raise kind(problem.format(line=line, values=" and ".join(shown)))


def _difference(known: list[float], values: list[float], are_paired: bool) -> tuple[float, float] | None:
    """Return a known number and a value that should have been it."""
    if are_paired:
        return next((pair for pair in zip(known, values, strict=True) if not _are_same(*pair)), None)
    distinct = dict.fromkeys(known)
    for value in values if 0 < len(known) < _MOST_KEPT else ():
        if value not in distinct and not any(_are_same(each, value) for each in distinct):
            return known[0], value
    return None


def _are_same(a: float | None, b: float | None) -> bool:
    if a is None or b is None:
        return True
    if isinstance(a, int) and isinstance(b, int):
        return a == b
    return math.isclose(a, b, rel_tol=_TOLERANCE) or (math.isnan(a) and math.isnan(b))
