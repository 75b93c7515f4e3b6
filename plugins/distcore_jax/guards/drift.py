"""Comparing, now and then, what one rank may compute alone and so is never compared where it is computed.

That is eager arithmetic on replicas, and an eager operation on a split array and a scalar.
"""

import collections
import os
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import numpy as np

from distcore import ArgumentError, DriftError
from distcore.allreduce import Peers
from distcore.backend import calling_line
from distcore_jax import _private

_SAMPLE = 256
"""About how many elements are compared of an array that JAX takes to be replicated."""
_EVERY = 256
"""A check begins after 1, 2, 4 and so on arrays of batches, and at least after this many."""
_WINDOW = 16
"""For how many more arrays scalars are noted. That is at least a step, unless a batch has more."""


class DriftChecks:
    """One runtime's checks, which the batches that all ranks shard give their common clock."""

    def __init__(self, peers: Peers) -> None:
        self._peers = peers
        self._arrays = 0
        self._are_replicas_due = False
        self._window_end: int | None = None
        self._scalars: dict[str, set[str]] = collections.defaultdict(set)
        """The values that each source line has used in this window."""

    def note_batch(self) -> None:
        """Count an array of a batch."""
        if not self._peers.can_compare or _private.is_under_staging():
            return
        self._arrays += 1
        begins = self._arrays % _EVERY == 0 or self._arrays.bit_count() == 1
        if self._window_end is not None and (begins or self._arrays == self._window_end):
            self._window_end = None
            self._compare_scalars()
        if begins:
            self._are_replicas_due, self._window_end = True, self._arrays + _WINDOW
            _private.forget_dispatches()

    def note_scalars(self, scalars: Sequence[Any]) -> bool:
        """Note those that meet a split array. Return whether later calls of the operation need that too."""
        if self._window_end is None or not scalars:
            return False
        self._scalars[os.path.basename(calling_line())].update(f"{np.asarray(each):.5g}" for each in scalars)
        return True

    def check_replicas(self, replicas: Iterable[jax.Array]) -> None:
        """Compare a step's replicated parameters, if that is due. All ranks call this."""
        if self._are_replicas_due:
            self._are_replicas_due = False
            if (rank := rank_apart(self._peers, "comparing replicas", list(replicas))) is not None:
                raise DriftError(
                    f"A step's parameters differ between rank 0 and rank {rank}. They were changed with a "
                    "value that the ranks do not have alike, such as unseeded noise. Seed it alike, or pass "
                    "it through rt.broadcast. dc.check_replicas names the parameters."
                )

    def _compare_scalars(self) -> None:
        mine = {line: sorted(values) for line, values in sorted(self._scalars.items())}
        self._scalars.clear()
        first, *others = self._peers.poll("comparing the scalars that met a split array", mine) or [mine]
        for rank, theirs in enumerate(others, 1):
            for line in sorted(first.keys() & theirs.keys()):
                ours, other = set(first[line]), set(theirs[line])
                if not (ours <= other or other <= ours):  # One rank may have run the line more often.
                    raise ArgumentError(
                        f"A number that meets a split array at {line} differs between rank 0 and rank "
                        f"{rank}. Seed it alike, or pass it through rt.broadcast."
                    )


def rank_apart(peers: Peers, caller: str, replicas: Sequence[jax.Array]) -> int | None:
    """Return a rank whose copies of some arrays differ from rank 0's by more than rounding."""
    if peers.size == 1 or not replicas:
        return None
    said = peers.poll(caller, list(map(_sample, replicas)))
    return next((rank for rank, own in enumerate(said) if not all(map(_is_close, own, said[0]))), None)


def _sample(replica: jax.Array) -> list[float]:
    own = replica.addressable_data(0)
    whole = np.asarray(own) if own.device.platform == "cpu" else own  # Only the sample leaves an accelerator.
    return np.asarray(whole.ravel()[:: whole.size // _SAMPLE | 1], np.float64).tolist()


def _is_close(sample: list[float], first: list[float]) -> bool:
    scale = np.abs(np.nan_to_num(first, posinf=0, neginf=0)).max(initial=1)
    return len(sample) == len(first) and np.allclose(sample, first, 1e-3, 1e-6 * scale, equal_nan=True)
