"""Whether ranks have a core each. Spinning on a shared core delays the very rank that is awaited."""

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TypedDict


class Cores(TypedDict):
    """What one process may run on, as JSON."""

    mask: str  # hexadecimal, a bit per core
    quota: float | None  # in cores


def own_cores() -> Cores:
    return {"mask": hex(sum(1 << core for core in os.sched_getaffinity(0))), "quota": cpu_quota()}


def short_of_cores(processes: Sequence[Cores]) -> bool:
    union = 0
    for process in processes:
        union |= int(process["mask"], 16)
    quotas = [process["quota"] for process in processes if process["quota"] is not None]
    return min([union.bit_count(), *quotas]) < len(processes)


def cpu_quota(
    membership: Path = Path("/proc/self/cgroup"), root: Path = Path("/sys/fs/cgroup")
) -> float | None:
    """Return the tightest CPU limit of this process's control groups and their ancestors, if any."""
    try:
        lines = os.fsdecode(membership.read_bytes()).splitlines()
    except OSError:
        return None
    quotas = []
    for line in lines:
        controllers, _, path = line.partition(":")[2].partition(":")
        if not controllers:
            files = ["cpu.max"]
        elif "cpu" in controllers.split(","):
            files = ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        group = Path(path.lstrip("/"))
        for level in (group, *group.parents):
            # A level with no limit lacks the files, or holds "max" or -1.
            with contextlib.suppress(OSError, ValueError):
                text = " ".join((root / controllers / level / name).read_text() for name in files)
                quota, period = map(int, text.split())
                if quota > 0:
                    quotas.append(quota / period)
    return min(quotas, default=None)
