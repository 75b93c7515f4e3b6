"""Comparing, now and then, what one rank may compute alone and so is never compared where it is computed.

That is eager arithmetic on replicas, and an eager operation on a split array and a scalar.
"""

import collections
import functools
import os
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from distcore import ArgumentError, DriftError
from distcore.allreduce import Peers
from distcore.backend import Network, Replica, calling_line, is_comparison_due
from distcore_jax import _private

_SAMPLE = 256
"""About how many elements are compared of an array that JAX takes to be replicated."""
_KEPT_ELEMENTS = 1024
"""A step's arrays up to this size are kept alive, since an eager update drops the step's inputs."""
_WINDOW = 16
"""For how many more arrays scalars are noted. That is at least a step, unless a batch has more."""


class DriftChecks:
    """One runtime's checks, which the batches that all ranks shard give their common clock."""

    def __init__(self, network: Network) -> None:
        self._peers, self._last_steps = network.world(), network.last_steps
        self._steps = 0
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
        begins = is_comparison_due(self._arrays)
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
                self.forget_step()
                raise DriftError(
                    f"A step's parameters differ between rank 0 and rank {rank}. They were changed with a "
                    "value that the ranks do not have alike, such as unseeded noise. Seed it alike, or pass "
                    "it through rt.broadcast. dc.check_replicas names the parameters."
                )

    def note_step(self, way: str, parameters: Sequence[jax.Array], small: Sequence[jax.Array]) -> None:
        """Note the parameters that a step has taken or returned. Each `way` to call it lists them alike."""
        self._steps += 1
        held = list(map(weakref.ref, parameters))
        self._last_steps.note(self, functools.partial(_replicas, f"{way} {self._steps}", held, small))

    def forget_step(self) -> None:
        """Leave the latest step out of the last comparison."""
        self._last_steps.note(self, tuple)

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


def is_small(array: jax.Array) -> bool:
    """Whether `DriftChecks.note_step` may keep an array alive."""
    return bool(array.aval.size <= _KEPT_ELEMENTS)


def _replicas(step: str, held: Sequence[Callable[[], Any]], kept: Sequence[jax.Array]) -> Iterator[Replica]:
    for position, reference in enumerate(held):
        if (array := reference()) is not None and not array.is_deleted() and not array.is_fully_addressable:
            shard, label = array.addressable_shards[0], f"A parameter of shape {array.aval.shape}"
            try:
                values = shard.data.block_until_ready()
            except (RuntimeError, ValueError):  # The step has failed, as whoever reads its results learns.
                return
            yield Replica(f"{step} {position} {shard.index}", label, values)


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
