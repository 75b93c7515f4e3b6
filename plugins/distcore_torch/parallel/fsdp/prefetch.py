"""Gathering the next block while this one computes, which only a GPU can do."""

import contextlib
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch

from distcore_torch.devices import SideStreams

Started = TypeVar("Started")


class Prefetch:
    """One model's. It expects the order of the last pass, which is the same on all ranks."""

    def __init__(self, device: torch.device) -> None:
        self.gathers, self.scatters = SideStreams([device]), SideStreams([device])
        self._following: dict[tuple[Any, Any], Any] = {}
        self._last: tuple[Any, Any, Hashable] = None, None, None
        self._ahead: tuple[Any, Any] = None, None
        self._is_starting = False

    def take(self, unit: Any, start: Callable[[Any], Started], stamp: Hashable) -> Started:
        """Return `start(unit)`, which may have been called already.

        What was started under another `stamp` is out of date.
        """
        if not self.gathers:
            return start(unit)
        (expected, started), self._ahead = self._ahead, (None, None)
        is_same_pass = self._last[1:] == (start, stamp)
        self._following[self._last[:2]] = unit if is_same_pass else None
        self._last = unit, start, stamp
        self.gathers.join()
        return started if is_same_pass and expected is unit else start(unit)

    def start_next(self) -> None:
        """Start on the unit that followed the last one before."""
        unit, start, _ = self._last
        following = self._following.get((unit, start))
        if following not in (None, unit) and not following.in_use:  # A running block may change its weights.
            self._is_starting = True
            try:
                self._ahead = following, start(following)
            finally:
                self._is_starting = False

    def stream(self) -> contextlib.AbstractContextManager[None]:
        """Return the scope for a gather alone. Autograd runs a node on the stream on which it was made."""
        return self.gathers.current() if self._is_starting else contextlib.nullcontext()
