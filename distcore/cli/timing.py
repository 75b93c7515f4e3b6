"""Checking and timing all-reduces on a running job. Every rank gets the same verdicts and the same times."""

import statistics
import time
from collections.abc import Callable, Sequence

import numpy as np

from distcore.errors import CommunicationError
from distcore.runtime import BatchAllReduce, Runtime
from distcore.tensors import Tensor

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
    expected = pattern * len(rt.devices) + sum(range(len(rt.devices)))
    for algorithm in algorithms:
        tensors = [rt.tensor(pattern + device.id, device=device.index) for device in rt.local_devices]
        right = all(
            np.array_equal(rt.to_numpy(t), expected) for t in _summing(rt, algorithm, inplace)(tensors)
        )
        culprit = rt.all_reduce(-1 if right else rt.rank, op="max")
        if culprit >= 0:
            raise CommunicationError(
                f"The {algorithm} all-reduce of {count} values is wrong on rank {culprit}."
            )


def measure(rt: Runtime, algorithms: Sequence[str], count: int, inplace: bool) -> list[float]:
    """Return each algorithm's median time on the slowest rank. They take turns, so noise hits all."""
    check_sums(rt, algorithms, count, inplace)
    # Zeros stay finite however often they are summed.
    tensors = [rt.tensor(np.zeros(count, np.float32), device=device.index) for device in rt.local_devices]
    sums = [_summing(rt, algorithm, inplace) for algorithm in algorithms]

    def one_round() -> list[float]:
        times = []
        for add_up in sums:
            rt.barrier()
            start = time.perf_counter()
            for total in add_up(tensors):
                rt.backend.ops.wait(total)
            times.append(time.perf_counter() - start)
        return times

    round_seconds = rt.all_reduce(min(sum(one_round()) for _ in range(_WARM_UP_CALLS)), op="max")
    rounds = min(max(int(_SECONDS_PER_SIZE / round_seconds), _FEWEST_CALLS), _MOST_CALLS)
    slowest = rt.all_reduce(np.array([one_round() for _ in range(rounds)]), op="max")
    return [statistics.median(column) for column in slowest.T.tolist()]


def _summing(rt: Runtime, algorithm: str, inplace: bool) -> Callable[[list[Tensor]], list[Tensor]]:
    """Return the call that a program would make to sum one tensor from each device."""
    if len(rt.local_devices) == 1:
        return lambda tensors: [rt.all_reduce(tensors[0], algorithm=algorithm, inplace=inplace)]
    reduce = BatchAllReduce(rt, algorithm)
    return lambda tensors: [row[0] for row in reduce([[tensor] for tensor in tensors], inplace=inplace)]
