"""Averages over many batches."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from distcore.errors import ArgumentError
from distcore.tensors.totals import note_count, note_read


class Metrics:
    """Running weighted means of per-example values, made by `Runtime.metrics`. Each example counts once."""

    def __init__(self, totals: Callable[[Any, Any], np.ndarray]) -> None:
        self._totals = totals
        self._sums: dict[str, np.ndarray] = {}

    def update(self, values: Mapping[str, Any], weight: Any = None) -> None:
        """Add one batch's values by name, weighted as in `Runtime.mean`. All ranks call this, eagerly."""
        if not isinstance(values, Mapping):
            raise ArgumentError(f"Metrics.update takes a dict by name, not a {type(values).__name__}.")
        totals = {name: self._totals(values[name], weight).astype(np.float64) for name in sorted(values)}
        for name in values:
            self._sums[name] = self._sums.get(name, 0) + totals[name]

    def result(self) -> dict[str, float]:
        """Return each mean so far, the same on every rank. A mean of nothing is NaN."""
        means = {
            name: float(total / count) if count else math.nan for name, (total, count) in self._sums.items()
        }
        for mean in means.values():
            note_read(mean)
        return means

    def counts(self) -> dict[str, float]:
        """Return the total weight behind each mean."""
        note_count()
        return {name: float(count) for name, (_, count) in self._sums.items()}

    def reset(self) -> None:
        """Start again."""
        self._sums.clear()
