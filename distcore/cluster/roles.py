"""The roles that a task can have, and the processes that a cluster's job specs describe."""

from collections.abc import Mapping
from typing import NamedTuple

from distcore.cluster.address import Address
from distcore.cluster.job_spec import LOCAL_JOB, JobSpec
from distcore.errors import ClusterError

MAX_TASKS = 4096
MODES = ("sync", "async")

JOBS = ("worker", "ps", "evaler", "decoder", "input", "controller", "train_summaries")
"""The job specs of a cluster. A process that several of them share takes its role from the first."""


class Role(NamedTuple):
    spec: str
    """The job that it belongs to."""
    modes: tuple[str, ...] = MODES
    drives_all: bool = False
    """Whether it uses the devices of every task of that job, and not only its own."""
    adds_summary: bool = False


ROLES = {
    "trainer": Role("worker", ("async",)),
    "trainer_client": Role("worker", ("sync",), drives_all=True),
    "executor_tpu": Role("worker", ("sync",), drives_all=True),
    "host_driven_executor_tpu": Role("worker", ("sync",), drives_all=True),
    "ps": Role("ps"),
    "input": Role("input"),
    "evaler": Role("evaler", adds_summary=True),
    "decoder": Role("decoder", adds_summary=True),
    "controller": Role("controller", adds_summary=True),
    "train_summaries": Role("train_summaries", adds_summary=True),
}

WORKER_ROLES = {"sync": "trainer_client", "async": "trainer"}
"""A worker's default role in each mode."""


def check(mode: str, job: str, task: int, specs: Mapping[str, JobSpec]) -> None:
    """Refuse a role that the mode or the job specs do not allow."""
    role = ROLES[job]
    replicas = specs[role.spec].replicas
    if mode not in role.modes:
        raise ClusterError(
            f"job is {job!r}, which runs only in {role.modes[0]} mode, and mode is {mode!r}. "
            f"Set job to {WORKER_ROLES[mode]!r}, or mode to {role.modes[0]!r}."
        )
    if replicas == 0:
        raise ClusterError(f"job is {job!r}, but {role.spec}.replicas is 0. Give that job at least one task.")
    if job in ("controller", "train_summaries") and replicas != 1:
        raise ClusterError(f"{job}.replicas is {replicas}. A cluster has one such task: set it to 1.")
    if not role.drives_all and task >= replicas:
        raise ClusterError(
            f"task is {task} and {role.spec}.replicas is {replicas}. Tasks run from 0 to replicas - 1."
        )
    if job == "trainer" and specs["ps"].replicas == 0 and replicas > 1:
        raise ClusterError(
            f"worker.replicas is {replicas} and ps.replicas is 0, but asynchronous workers share their "
            "variables through parameter servers. Add some, or use sync mode."
        )


def own_processes(specs: Mapping[str, JobSpec]) -> dict[str, range]:
    """Return each job's tasks that need a process, because they are not colocated with an earlier job's."""
    taken: dict[str, int] = {}
    tasks = {}
    for job in JOBS:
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


def check_targets(job: str, spec: JobSpec) -> None:
    """Refuse a job that has targets, but not one for each task."""
    if spec.targets and len(spec.targets) != spec.replicas:
        raise ClusterError(
            f"{job}.targets lists {len(spec.targets)} addresses and {job}.replicas is {spec.replicas}. "
            "Give one address for each task."
        )
