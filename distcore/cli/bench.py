"""`distcore bench`: time an all-reduce by size, through shared memory and through the framework's engine."""

import argparse
import os
import statistics
import sys
import time

import numpy as np

from distcore.backend import discovery
from distcore.cli.sizes import format_size, parse_size
from distcore.cluster import Cluster
from distcore.cluster import environment as env
from distcore.errors import ArgumentError, CommunicationError
from distcore.launch import LocalJob, launch
from distcore.runtime import Runtime, init

ALGORITHMS = ("auto", "native")
MAX_SIZE = 4 << 30
_WARM_UP_CALLS = 2
_FEWEST_CALLS, _MOST_CALLS = 7, 200
_SECONDS_PER_SIZE = 1.0


def add_parser(subparsers: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = subparsers.add_parser(
        "bench",
        help="time all-reduce by size",
        description="Time a float32 all-reduce with algorithm='auto' and 'native', and check its results.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("-n", "--processes", type=int, default=2, metavar="N", help="how many to start (default: 2)")
    add("--backend", metavar="B", help="the backend to time (default: each that has its framework)")
    add("--sizes", default="4KiB,64KiB,1MiB,16MiB,97.5MiB", help="separated by commas (default: %(default)s)")
    add("--inplace", action="store_true", help="pass inplace=True")
    add("--cpu", action="store_true", help="hide the GPUs from the job")
    parser.set_defaults(handler=bench)


def bench(arguments: argparse.Namespace) -> int:
    sizes = [parse_size(text) for text in arguments.sizes.split(",")]
    if not all(4 <= size <= MAX_SIZE for size in sizes):
        raise ArgumentError(
            f"Sizes run from 4 B to {format_size(MAX_SIZE)}, but --sizes is {arguments.sizes!r}."
        )
    if Cluster.detect().world_size > 1:  # This process is a rank, of the job below or of the user's own.
        with init(arguments.backend) as rt:
            _print_table(rt, sizes, arguments.inplace)
        return 0
    if arguments.processes < 2:
        raise ArgumentError(f"An all-reduce needs 2 processes or more, but -n is {arguments.processes}.")
    command = [sys.executable, "-P", "-m", "distcore", "bench", f"--sizes={arguments.sizes}"]
    command += ["--inplace"] * arguments.inplace
    for backend in _backends(arguments.backend or os.environ.get(env.BACKEND)):
        if code := launch(LocalJob(command, arguments.processes, backend, cpu=arguments.cpu)):
            return code
    return 0


def _backends(name: str | None) -> list[str]:
    registry = discovery.discover()
    if name:
        return [registry.find(name).name]
    frameworks = [info for info in registry.backends.values() if info.requires]
    installed = [info.name for info in frameworks if discovery.is_installed(info)]
    if not installed:
        commands = "; ".join(map(discovery.install_command, frameworks))
        raise ArgumentError(f"No framework is installed. Run one of: {commands}")
    return installed


def _print_table(rt: Runtime, sizes: list[int], inplace: bool) -> None:
    def say(line: str) -> None:
        if rt.rank == 0:
            print(line, flush=True)

    shared = rt.uses_shared_memory and rt.backend.device_type == "cpu"
    say(
        f"{rt.backend.name} {rt.backend.version}, {rt.world_size} processes on {rt.backend.device_type}, "
        f"shared memory {'in use' if shared else 'not in use'}; medians, float32{', in place' * inplace}"
    )
    say(
        f"{'size':>10}"
        + "".join(f"{f'{name} ms':>12}{'GB/s':>8}" for name in ALGORITHMS)
        + f"{'speed-up':>10}"
    )
    for size in sizes:
        auto, native = times = _measure(rt, size // 4, inplace)
        columns = "".join(f"{seconds * 1e3:12.3f}{size / seconds / 1e9:8.2f}" for seconds in times)
        say(f"{format_size(size):>10}{columns}{native / auto:9.1f}x")


def _measure(rt: Runtime, count: int, inplace: bool) -> list[float]:
    """Return each algorithm's median time on the slowest rank. They take turns, so noise hits both."""
    pattern = (np.arange(count, dtype=np.int32) % 251).astype(np.float32)
    for algorithm in ALGORITHMS:
        total = rt.all_reduce(rt.tensor(pattern + rt.rank), algorithm=algorithm, inplace=inplace)
        if not np.array_equal(rt.to_numpy(total), pattern * rt.world_size + sum(range(rt.world_size))):
            raise CommunicationError(
                f"The {algorithm} all-reduce of {count} values is wrong on rank {rt.rank}."
            )
    tensor = rt.tensor(np.zeros(count, np.float32))  # Zeros stay finite however often they are summed.

    def one_round() -> list[float]:
        times = []
        for algorithm in ALGORITHMS:
            rt.barrier()
            start = time.perf_counter()
            rt.backend.ops.wait(rt.all_reduce(tensor, algorithm=algorithm, inplace=inplace))
            times.append(time.perf_counter() - start)
        return times

    round_seconds = rt.all_reduce(min(sum(one_round()) for _ in range(_WARM_UP_CALLS)), op="max")
    rounds = min(max(int(_SECONDS_PER_SIZE / round_seconds), _FEWEST_CALLS), _MOST_CALLS)
    slowest = rt.all_reduce(np.array([one_round() for _ in range(rounds)]), op="max")
    return [statistics.median(column) for column in slowest.T.tolist()]
