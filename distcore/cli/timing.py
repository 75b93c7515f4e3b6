"""Checking and timing all-reduces on a running job. Every rank gets the same verdicts and the same times."""

import statistics
import time
from collections.abc import Sequence

import numpy as np

from distcore.errors import CommunicationError
from distcore.runtime import Runtime

_WARM_UP_CALLS = 2
_FEWEST_CALLS, _MOST_CALLS = 7, 200
_SECONDS_PER_SIZE = 1.0


def say(rt: Runtime, line: str) -> None:
    """Print a line once for the whole job."""
    if rt.rank == 0:
        print(line, flush=True)


def check_sums(rt: Runtime, algorithms: Sequence[str], count: int, inplace: bool) -> None:
    """Raise on every rank if an algorithm gives any rank a wrong sum of `count` values."""
    pattern = (np.arange(count, dtype=np.int32) % 251).astype(np.float32)
    expected = pattern * rt.world_size + sum(range(rt.world_size))
    for algorithm in algorithms:
        total = rt.all_reduce(rt.tensor(pattern + rt.rank), algorithm=algorithm, inplace=inplace)
        culprit = rt.all_reduce(-1 if np.array_equal(rt.to_numpy(total), expected) else rt.rank, op="max")
        if culprit >= 0:
            raise CommunicationError(
                f"The {algorithm} all-reduce of {count} values is wrong on rank {culprit}."
            )


def measure(rt: Runtime, algorithms: Sequence[str], count: int, inplace: bool) -> list[float]:
    """Return each algorithm's median time on the slowest rank. They take turns, so noise hits all."""
    check_sums(rt, algorithms, count, inplace)
    tensor = rt.tensor(np.zeros(count, np.float32))  # Zeros stay finite however often they are summed.

    def one_round() -> list[float]:
        times = []
        for algorithm in algorithms:
            rt.barrier()
            start = time.perf_counter()
            rt.backend.ops.wait(rt.all_reduce(tensor, algorithm=algorithm, inplace=inplace))
            times.append(time.perf_counter() - start)
        return times

    round_seconds = rt.all_reduce(min(sum(one_round()) for _ in range(_WARM_UP_CALLS)), op="max")
    rounds = min(max(int(_SECONDS_PER_SIZE / round_seconds), _FEWEST_CALLS), _MOST_CALLS)
    slowest = rt.all_reduce(np.array([one_round() for _ in range(rounds)]), op="max")
    return [statistics.median(column) for column in slowest.T.tolist()]
