"""`distcore bench`: time an all-reduce by size, against the framework's engine or among all algorithms."""

import argparse
import os
import sys

from distcore.backend import discovery
from distcore.cli.candidates import listed_candidates
from distcore.cli.sizes import format_size, parse_size
from distcore.cli.timing import measure, say
from distcore.cli.tuning import tune
from distcore.cluster import Cluster
from distcore.cluster import environment as env
from distcore.errors import ArgumentError
from distcore.launch import LocalJob, launch
from distcore.runtime import Runtime, init

ALGORITHMS = ("auto", "native")
MAX_SIZE = 4 << 30
MAX_SIZES = 32


def add_parser(subparsers: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = subparsers.add_parser(
        "bench",
        help="time all-reduce by size",
        description="Time a float32 all-reduce with algorithm='auto' and 'native', and check its results.",
    )
    add = parser.add_argument
    add("-n", "--processes", type=int, default=2, metavar="N", help="how many to start (default: 2)")
    add("--backend", metavar="B", help="the backend to time (default: each that has its framework)")
    add("--sizes", default="4KiB,64KiB,1MiB,16MiB,97.5MiB", help="separated by commas (default: %(default)s)")
    add("--inplace", action="store_true", help="pass inplace=True")
    add("--cpu", action="store_true", help="hide the GPUs from the job")
    add("--tune", action="store_true", help="time every algorithm, and print the best spec string by size")
    add("--algorithms", metavar="SPECS", help="those that --tune compares, separated by commas")
    parser.set_defaults(handler=bench)


def bench(arguments: argparse.Namespace) -> int:
    sizes = [parse_size(text) for text in arguments.sizes.split(",")]
    if not all(4 <= size <= MAX_SIZE for size in sizes):
        raise ArgumentError(
            f"Sizes run from 4 B to {format_size(MAX_SIZE)}, but --sizes is {arguments.sizes!r}."
        )
    if len(sizes) > MAX_SIZES:
        raise ArgumentError(f"--sizes lists {len(sizes)} sizes. Give at most {MAX_SIZES}.")
    listed = _listed(arguments)
    if Cluster.detect().world_size > 1 or (env.read_count(os.environ, env.DEVICES_PER_PROCESS) or 1) > 1:
        # This process is a rank, of the job below or of the user's own.
        with init(arguments.backend) as rt:
            _print_title(rt, arguments.inplace)
            if arguments.tune:
                say(rt, f"best spec: {tune(rt, [size // 4 for size in sizes], listed, arguments.inplace)}")
            else:
                _print_table(rt, sizes, arguments.inplace)
        return 0
    if arguments.processes < 2:
        raise ArgumentError(f"An all-reduce needs 2 processes or more, but -n is {arguments.processes}.")
    command = [sys.executable, "-P", "-m", "distcore", "bench", f"--sizes={arguments.sizes}"]
    command += ["--inplace"] * arguments.inplace + ["--tune"] * arguments.tune
    command += [f"--algorithms={','.join(listed)}"] if listed else []
    for backend in _backends(arguments.backend or os.environ.get(env.BACKEND)):
        if code := launch(LocalJob(command, arguments.processes, backend=backend, cpu=arguments.cpu)):
            return code
    return 0


def _listed(arguments: argparse.Namespace) -> list[str] | None:
    if arguments.algorithms is None:
        return None
    if not arguments.tune:
        raise ArgumentError("--algorithms lists what --tune compares. Add --tune.")
    if ":" in arguments.algorithms:
        raise ArgumentError(
            "--tune finds the size limits itself. List algorithms without any in --algorithms."
        )
    return listed_candidates(arguments.algorithms)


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


def _print_title(rt: Runtime, inplace: bool) -> None:
    shared = rt.uses_shared_memory and rt.backend.device_type == "cpu"
    say(
        rt,
        f"{rt.backend.name} {rt.backend.version}, {rt.world_size} processes on {rt.backend.device_type}, "
        f"shared memory {'in use' if shared else 'not in use'}; medians, float32{', in place' * inplace}",
    )


def _print_table(rt: Runtime, sizes: list[int], inplace: bool) -> None:
    headings = "".join(f"{f'{name} ms':>12}{'GB/s':>8}" for name in ALGORITHMS)
    say(rt, f"{'size':>10}{headings}{'speed-up':>10}")
    for size in sizes:
        auto, native = times = measure(rt, ALGORITHMS, size // 4, inplace)
        columns = "".join(f"{seconds * 1e3:12.3f}{size / seconds / 1e9:8.2f}" for seconds in times)
        say(rt, f"{format_size(size):>10}{columns}{native / auto:9.1f}x")
