"""The processes that a cluster's job specs describe."""

from collections.abc import Mapping

from distcore.cluster import roles
from distcore.cluster.address import Address
from distcore.cluster.job_spec import LOCAL_JOB, JobSpec
from distcore.cluster.layout import check_targets
from distcore.errors import ClusterError

MAX_TASKS = 4096


def own_processes(specs: Mapping[str, JobSpec]) -> dict[str, range]:
    """Return, for each job, those of its tasks that do not live in the process of an earlier job."""
    taken: dict[str, int] = {}
    tasks = {}
    for job in roles.JOBS:
        spec = specs[job]
        replicas = spec.replicas if job == "worker" or spec.name != LOCAL_JOB else 0
        tasks[job] = range(taken.get(spec.name, 0), replicas)
        taken[spec.name] = max(replicas, taken.get(spec.name, 0))
    return tasks


def check_startable(specs: Mapping[str, JobSpec]) -> None:
    """Refuse job specs whose tasks could not all run at once."""
    tasks = own_processes(specs)
    if (total := sum(map(len, tasks.values()))) > MAX_TASKS:
        raise ClusterError(f"The cluster has {total} tasks. Describe at most {MAX_TASKS}.")
    owners: dict[Address, str] = {}
    for job, spec in specs.items():
        check_targets(job, spec)
        for index in tasks[job] if spec.addresses else ():
            task, address = f"{job}.targets[{index}]", spec.addresses[index]
            if owners.setdefault(address, task) != task:
                raise ClusterError(
                    f"{owners[address]} and {task} are both {address}. Give each task an address of its own."
                )
