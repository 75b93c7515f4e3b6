"""Sharing the CPU cores out among ranks."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "TF_NUM_INTRAOP_THREADS",
)


def available(topology: Path = Path("/sys/devices/system/cpu")) -> list[tuple[int, ...]]:
    """Return the physical cores this process may use, socket by socket, each as its hardware threads."""
    cpus = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    sockets: dict[str, dict[str, list[int]]] = {}
    for cpu in sorted(cpus):
        folder = topology / f"cpu{cpu}" / "topology"
        try:
            socket = (folder / "physical_package_id").read_text()
            siblings = (folder / "thread_siblings_list").read_text()
        except OSError:
            socket, siblings = "", str(cpu)
        sockets.setdefault(socket, {}).setdefault(siblings, []).append(cpu)
    return [tuple(core) for cores in sockets.values() for core in cores.values()]


def share_out(cores: Sequence[tuple[int, ...]], ranks: int) -> list[tuple[int, ...]]:
    """Give each rank its own CPUs: whole cores if there are enough, else hardware threads, else none."""
    units = cores if len(cores) >= ranks else [(cpu,) for core in cores for cpu in core]
    if not 0 < ranks <= len(units):
        return [()] * ranks
    size, extra = divmod(len(units), ranks)
    starts = [rank * size + min(rank, extra) for rank in range(ranks + 1)]
    return [sum(units[starts[rank] : starts[rank + 1]], ()) for rank in range(ranks)]


def thread_limits(threads: int, environ: Mapping[str, str]) -> dict[str, str]:
    """Return the thread-pool sizes that the user has not set."""
    # The libraries prefer their own variable to OpenMP's, so theirs must not undo the user's choice of it.
    chosen = environ.get("OMP_NUM_THREADS", "")
    count = chosen if chosen.isdigit() else str(threads)
    return {name: count for name in THREAD_VARIABLES if not environ.get(name)}
