"""Finding replicas that have drifted apart: in some steps, and after the last one.

A comparison in every step would slow training, and no rank knows which step is the last. So each step only
notes where its replicas are. They are read when a checkpoint is saved and when the runtime closes.
"""

import itertools
import os
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from distcore.backend.digests import host_values
from distcore.control import threads
from distcore.control.membership import Membership
from distcore.control.overlay import neighbours_of
from distcore.errors import DriftError
from distcore.tensors import Tensor, TensorOps

_WIDTH = 1 << 12
_PROJECTION = np.cos(np.arange(4 * _WIDTH))
_TOLERANCE = 1e-4
"""Some updates on a GPU add in another order on each rank."""
_TOPIC = "replicas"
_ANSWER_SECONDS = 1.0
_KEPT_ELEMENTS = 1 << 22

Summaries: TypeAlias = Mapping[str, Sequence[Any]]
"""A label, a projection and a norm for the key of each `Replica`."""


class Replica(NamedTuple):
    """This rank's copy of a tensor, or of one part of it."""

    key: str
    """Equal on the ranks whose copies should be equal. A copy that no other rank has is not compared."""
    label: str
    """What an error calls it, at the start of a sentence."""
    values: Tensor | np.ndarray | tuple[float, float]
    """Or their projection, from `LastSteps.summary_of`."""


def is_comparison_due(step: int, period: int = 256) -> bool:
    """Whether ranks compare their replicas in a step: in steps 1, 2, 4 and so on, and once in each period."""
    return step.bit_count() == 1 or step % period == 0


def project(values: np.ndarray) -> tuple[float, float]:
    """Return a number that depends on all elements and their order, and a norm by which to judge it."""
    flat = values.reshape(-1).real
    if flat.size > _WIDTH:
        rows, rest = np.split(flat, [flat.size - flat.size % _WIDTH])
        with np.errstate(all="ignore"):
            sums = rows.reshape(-1, _WIDTH).sum(0, np.result_type(flat.dtype, np.float32))
        flat = np.concatenate([sums, rest, flat[:: flat.size // _WIDTH | 1]], dtype=np.float64)
    flat = flat.astype(np.float64)
    flat[~(abs(flat) < 1e100)] = -1
    return float((flat * _PROJECTION[: flat.size]).sum()), float((flat * flat).sum() ** 0.5)


def summarize_replicas(ops: TensorOps, replicas: Iterable[Replica]) -> Summaries:
    """Return what `find_drift` needs of this rank's replicas, as JSON."""
    return {key: (label, *_summary(ops, values)) for key, label, values in replicas}


def _summary(ops: TensorOps, values: Any) -> tuple[float, float]:
    if isinstance(values, tuple):
        return values
    return project(values if isinstance(values, np.ndarray) else host_values(ops, values))


def find_drift(by_rank: Mapping[int, Summaries], occasion: str) -> str | None:
    """Return the message of a `DriftError`, if two ranks differ in a replica by more than rounding."""
    first: dict[str, tuple[int, float]] = {}
    for rank, summaries in sorted(by_rank.items()):
        for key, (label, projection, norm) in summaries.items():
            other, expected = first.setdefault(key, (rank, projection))
            if abs(projection - expected) > _TOLERANCE * norm:
                return (
                    f"{label} differs between rank {other} and rank {rank} {occasion}. Whatever changes a "
                    "model, its optimizer or a sharded tensor, such as setting the learning rate, adding "
                    "noise or restoring weights, has to do the same on every rank."
                )
    return None


class LastSteps:
    """The replicas of each model, as its latest step left them."""

    def __init__(self, ops: TensorOps, rank: int) -> None:
        self._ops, self._rank, self._process = ops, rank, os.getpid()
        self._readers: dict[Hashable, Callable[[], Iterable[Replica]]] = {}
        self._membership: Membership | None = None
        self._final: dict[int, Summaries] = {}
        """What this rank and its neighbours had when they closed."""
        self.recent: dict[str, tuple[str, float, float]] = {}
        """Running summaries, from zero, of values that all ranks must have used alike.

        The next exchange of a batch compares them, and so do a save and closing. A norm of 0 allows no
        difference.
        """

    def note(self, model: Hashable, read: Callable[[], Iterable[Replica]]) -> None:
        """Note a step, with a function that gives its replicas later, without communicating.

        That leaves out what the program has changed since training, which one rank may do alone.
        """
        self._readers[model] = read

    def summary_of(self, values: Tensor) -> tuple[float, float]:
        """Return what stands for the values of a `Replica`, once the program has dropped its tensor."""
        return _summary(self._ops, values)

    @staticmethod
    def to_keep(sizes: Mapping[int, int]) -> list[int]:
        """Choose the smallest tensors, by position, for a framework that cannot read one as it is dropped.

        Keeping those alive costs little memory.
        """
        places = sorted(sizes, key=sizes.__getitem__)
        totals = itertools.accumulate(sizes[place] for place in places)
        return [place for place, total in zip(places, totals, strict=True) if total <= _KEPT_ELEMENTS]

    def forget(self) -> None:
        """Compare nothing of the steps so far."""
        self._readers.clear()
        self.take_recent()

    def take_recent(self) -> Summaries:
        """Return the `recent` summaries, and start them again."""
        taken, self.recent = self.recent, {key: (label, 0, 0) for key, (label, _, _) in self.recent.items()}
        return taken

    def summaries(self) -> Summaries:
        """Return this rank's side of a comparison."""
        replicas = (each for read in self._readers.values() for each in read())
        return {**self.recent, **summarize_replicas(self._ops, replicas)}

    def listen(self, membership: Membership) -> None:
        """Keep the summaries of the ranks that close before this one."""

        def answer(message: list[Any]) -> Summaries | None:
            self._final[message[0]] = message[1]
            return self._final.get(self._rank)

        self._membership, membership.requests.handlers[_TOPIC] = membership, answer

    def compare_at_close(self) -> DriftError | None:
        """Leave this rank's summaries with its neighbours, and compare those of any that have closed.

        No rank waits for another's program, so only the later of two is sure to see a difference.
        """
        membership = self._membership
        if not membership or membership.fault or os.getpid() != self._process:
            return None
        if not threads.is_owner_thread() or not (own := self.summaries()):
            return None
        self._final[self._rank], requests = own, membership.requests
        present = [each for each in neighbours_of(self._rank, requests.size) if each not in membership.gone]
        answers = requests.ask(_TOPIC, [self._rank, own], present, _ANSWER_SECONDS)
        closed = self._final | {rank: theirs for rank, theirs in answers.items() if theirs}
        problem = find_drift(closed, "at the end of training")
        return DriftError(problem) if problem else None
