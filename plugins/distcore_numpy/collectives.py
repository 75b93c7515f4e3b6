"""`AllReduceAlgorithm` on NumPy: reference collectives between simulated devices, each of them a thread."""

import collections
import functools
import threading
from collections.abc import Sequence

import numpy as np

from distcore import CommunicationError
from distcore.allreduce import Engine
from distcore.tensors import Tensor

_COMBINE = {"sum": np.add, "min": np.minimum, "max": np.maximum}


class Rendezvous:
    """Where the devices of one run leave values for each other."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._values: dict[tuple[tuple[int, ...], int], dict[int, Tensor]] = collections.defaultdict(dict)
        self._arrivals: collections.Counter[tuple[tuple[int, ...], int]] = collections.Counter()
        self._departures: collections.Counter[tuple[tuple[int, ...], int]] = collections.Counter()
        self._finished: set[int] = set()

    def exchange(self, group: tuple[int, ...], device: int, value: Tensor) -> list[Tensor]:
        """Return the value of each member of the group."""
        with self._changed:
            self._arrivals[group, device] += 1
            call = group, self._arrivals[group, device]
            values = self._values[call]
            values[device] = np.array(value)
            if len(values) == len(group):
                self._changed.notify_all()
            while missing := set(group) - values.keys():
                if gone := missing & self._finished:
                    raise CommunicationError(
                        f"Device {min(gone)} ended without joining a collective of {group}."
                    )
                self._changed.wait()
            self._departures[call] += 1
            if self._departures[call] == len(group):
                del self._values[call]
            return [values[member] for member in group]

    def finish(self, device: int) -> None:
        """Say that a device will join no more collectives."""
        with self._changed:
            self._finished.add(device)
            self._changed.notify_all()


class ThreadEngine(Engine):
    """Every member sees every value, and takes what the collective gives it."""

    def __init__(self, rendezvous: Rendezvous, group: tuple[int, ...], device: int) -> None:
        self._exchange = functools.partial(rendezvous.exchange, group, device)
        self._index = group.index(device)

    def all_reduce(self, tensor: Tensor, op: str, *, overwrite: bool = False) -> Tensor:
        return np.array(functools.reduce(_COMBINE[op], self._exchange(tensor)))

    def broadcast(self, tensor: Tensor, root: int, *, overwrite: bool = False) -> Tensor:
        return self._exchange(tensor)[root].copy()

    def all_gather(self, tensor: Tensor) -> Tensor:
        return np.stack(self._exchange(tensor))

    def reduce_scatter(self, stacked: Tensor, op: str) -> Tensor:
        return np.array(functools.reduce(_COMBINE[op], self.all_to_all(stacked)))

    def all_to_all(self, stacked: Tensor) -> Tensor:
        return np.stack([theirs[self._index] for theirs in self._exchange(stacked)])

    def permute(self, tensor: Tensor, pairs: Sequence[tuple[int, int]]) -> Tensor:
        values = self._exchange(tensor)
        source = {target: source for source, target in pairs}.get(self._index)
        return np.zeros_like(tensor) if source is None else values[source].copy()

    def barrier(self) -> None:
        self._exchange(0)
