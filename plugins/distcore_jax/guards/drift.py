"""Comparing later what would take too many exchanges to compare where it is computed.

That is eager arithmetic on replicas, and an eager operation on a split array and a scalar.
"""

import functools
import os
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import xxhash

from distcore import DriftError
from distcore.backend import Network, Replica, calling_line, is_comparison_due, project
from distcore_jax import _private

_SAMPLE = 256
"""About how many elements are compared of an array that JAX takes to be replicated."""
_ALL, _ANY_NUMBER = "all scalars", "The series of eager operations on a split array and a number"
"""Every rank has this digest, even one that has skipped a line which the others ran."""


class DriftChecks:
    """One runtime's checks, which the batches that all ranks shard give their common clock."""

    def __init__(self, network: Network) -> None:
        self._peers, self._last_steps = network.world(), network.last_steps
        self._steps = 0
        self._arrays = 0
        self._are_replicas_due = False
        self._last_steps.recent[_ALL] = _ANY_NUMBER, 0, 0

    def note_batch(self) -> None:
        """Count an array of a batch."""
        if not self._peers.can_compare or _private.is_under_staging():
            return
        self._arrays += 1
        if is_comparison_due(self._arrays):
            self._are_replicas_due = True
            _private.forget_dispatches()

    def note_scalars(self, digests: Sequence[int], replicas: Sequence[jax.Array]) -> None:
        """Have the next exchange compare scalars: local ones by digest, and replicas up to rounding."""
        line = os.path.basename(calling_line())
        label, recent = f"A number that meets a split array at {line}", self._last_steps.recent
        for replica in replicas:
            value, norm = project(np.asarray(replica.addressable_data(0)))
            _, total, norms = recent.get(key := f"replicas at {line}", (label, 0, 0))
            recent[key] = label, total + value, norms + norm
        self._extend(f"scalars at {line}", label, str(digests))
        self._extend(_ALL, _ANY_NUMBER, str(digests))

    def _extend(self, key: str, label: str, text: str) -> None:
        """Add to a digest, which goes last so that an error names a line if it can."""
        _, digest, _ = self._last_steps.recent.pop(key, (label, 0, 0))
        self._last_steps.recent[key] = label, xxhash.xxh3_64_intdigest(f"{digest} {text}".encode()), 0

    def check_replicas(self, replicas: Iterable[jax.Array]) -> None:
        """Compare a step's replicated parameters, if that is due. All ranks call this."""
        if self._are_replicas_due:
            self._are_replicas_due = False
            said = self._peers.poll("comparing replicas", list(map(sample_of, replicas)))
            if (rank := rank_apart(said)) is not None:
                self.forget_step()
                raise DriftError(
                    f"A step's parameters differ between rank 0 and rank {rank}. They were changed with a "
                    "value that the ranks do not have alike, such as unseeded noise. Seed it alike, or pass "
                    "it through rt.broadcast. dc.check_replicas names the parameters."
                )

    def to_keep(self, arrays: Mapping[int, jax.Array]) -> list[int]:
        """Choose those to keep alive, since an eager update or the end of training drops the arrays."""
        return self._last_steps.to_keep({place: array.aval.size for place, array in arrays.items()})

    def note_step(self, way: str, parameters: Sequence[jax.Array], small: Sequence[jax.Array]) -> None:
        """Note the parameters that a step has taken or returned. Each `way` to call it lists them alike."""
        self._steps += 1
        held = list(map(weakref.ref, parameters))
        self._last_steps.note(self, functools.partial(_replicas, f"{way} {self._steps}", held, small))

    def forget_step(self) -> None:
        """Leave the latest step out of the last comparison."""
        self._last_steps.note(self, tuple)


def _replicas(step: str, held: Sequence[Callable[[], Any]], kept: Sequence[jax.Array]) -> Iterator[Replica]:
    for position, reference in enumerate(held):
        if (array := reference()) is not None and not array.is_deleted() and not array.is_fully_addressable:
            shard, label = array.addressable_shards[0], f"A parameter of shape {array.aval.shape}"
            try:
                values = shard.data.block_until_ready()
            except (RuntimeError, ValueError):  # The step has failed, as whoever reads its results learns.
                return
            yield Replica(f"{step} {position} {shard.index}", label, values)


def rank_apart(said: Sequence[Sequence[list[float]]]) -> int | None:
    """Given each rank's samples of some arrays, return one that differs from rank 0 by more than rounding."""
    return next((rank for rank, own in enumerate(said) if not all(map(_is_close, own, said[0]))), None)


def sample_of(replica: jax.Array) -> list[float]:
    """Return some elements of this process's copy."""
    own = replica.addressable_data(0)
    whole = np.asarray(own) if own.device.platform == "cpu" else own  # Only the sample leaves an accelerator.
    return np.asarray(whole.ravel()[:: whole.size // _SAMPLE | 1], np.float64).tolist()


def _is_close(sample: list[float], first: list[float]) -> bool:
    scale = np.abs(np.nan_to_num(first, posinf=0, neginf=0)).max(initial=1)
    return len(sample) == len(first) and np.allclose(sample, first, 1e-3, 1e-6 * scale, equal_nan=True)
