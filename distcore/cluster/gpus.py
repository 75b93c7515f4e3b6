"""Counting and sharing out the GPUs without importing a framework."""

import itertools
import subprocess
from collections.abc import Mapping, Sequence

from distcore.cluster import environment as env
from distcore.errors import ArgumentError, BackendError

VISIBLE_DEVICES = "CUDA_VISIBLE_DEVICES"
_QUERY_SECONDS = 20


def count(environ: Mapping[str, str]) -> int:
    """Return how many NVIDIA GPUs a process with these variables sees."""
    return len(_visible(environ))


def _visible(environ: Mapping[str, str]) -> list[str]:
    if VISIBLE_DEVICES in environ:
        # CUDA reads the list only as far as the first entry that names no device, such as -1.
        entries = (entry.strip() for entry in environ[VISIBLE_DEVICES].split(","))
        named = itertools.takewhile(lambda e: e.isdigit() or e.startswith(("GPU-", "MIG-")), entries)
        return list(dict.fromkeys(named))
    try:
        listing = subprocess.run(
            ["nvidia-smi", "-L"],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            env=environ,
            timeout=_QUERY_SECONDS,
        )
    except (OSError, ValueError, subprocess.TimeoutExpired):
        return []
    return list(map(str, range(sum(line.startswith(b"GPU ") for line in listing.stdout.splitlines()))))


def own(visible: int, local_rank: int, wanted: int) -> range:
    """Return which of its visible GPUs a process takes: all, if a scheduler has shown it only its own."""
    if visible in (0, wanted):
        return range(visible)
    first = local_rank * wanted
    if first + wanted > visible:
        raise BackendError(
            f"Local rank {local_rank} needs GPUs {first} to {first + wanted - 1} and sees {visible}. "
            f"Use fewer processes or devices per process, or set {VISIBLE_DEVICES}='' to run on the CPU."
        )
    return range(first, first + wanted)


def share_out(needs: Sequence[int], together: int, environ: Mapping[str, str]) -> list[str]:
    """Return each task's visible GPUs. The first `together` tasks also see each other's, for NCCL's sake."""
    found = _visible(environ) if any(needs) else []
    if len(found) < sum(needs):
        raise ArgumentError(
            f"This node's tasks need {sum(needs)} GPUs, and it has {len(found)} to give. "
            "Lower gpus_per_replica or replicas in the cluster, or add nodes."
        )
    ends = [0, *itertools.accumulate(needs)]
    return [
        ",".join(found[: ends[together]] if task < together else found[ends[task] : ends[task + 1]])
        for task in range(len(needs))
    ]


def of_slots(slots: Sequence[int], environ: Mapping[str, str]) -> dict[str, str]:
    """Return the variable that hides all GPUs but those of these local ranks. Without GPUs there is none."""
    each, found = env.read_count(environ, env.DEVICES_PER_PROCESS) or 1, _visible(environ)
    kept = [gpu for slot in slots for gpu in found[slot * each : (slot + 1) * each]]
    return {VISIBLE_DEVICES: ",".join(kept)} if found else {}


def check_enough(processes: int, environ: Mapping[str, str]) -> None:
    """Refuse a job that would run on GPUs but cannot give every rank its own."""
    each = env.read_count(environ, env.DEVICES_PER_PROCESS) or 1
    needed = processes * each
    if needed == 1:
        return
    found = count(environ)
    if 0 < found < needed:
        source = f"{VISIBLE_DEVICES} lists" if VISIBLE_DEVICES in environ else "this machine has"
        fewer = f"at most -n {found // each}" if found >= each else "fewer processes and devices per process"
        raise ArgumentError(
            f"The job needs {needed} GPUs (processes: {processes}, devices per process: {each}), "
            f"but {source} {found}. Use {fewer}, or pass --cpu to run without GPUs."
        )
