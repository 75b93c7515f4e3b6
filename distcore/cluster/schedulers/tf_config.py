"""TensorFlow's TF_CONFIG, which lists every task's address and says which task this is."""

from typing import Any

from distcore.cluster import checks, roles
from distcore.cluster.job_spec import JobSpec
from distcore.cluster.schedulers.claims import Claim, Variables
from distcore.errors import ClusterError
from distcore.reading import brief

_NAME = "TF_CONFIG"
_JOBS = {"chief": "worker", "master": "worker", "worker": "worker", "ps": "ps", "evaluator": "evaler"}
"""By task type, the job that it joins. ``master`` is the older name of ``chief``."""


def tf_config(variables: Variables) -> Claim | str | None:
    """The chief becomes worker 0, and the workers follow it. With servers, the mode is async."""
    if not variables.has(_NAME):
        return None
    document = variables.json(_NAME)
    with checks.prefixing(f"{_NAME}: "):
        if "sparseCluster" in document:
            raise ClusterError("sparseCluster lists only some of the workers. List them all, in cluster.")
        listed = {kind: _targets(kind, value) for kind, value in _table(document, "cluster").items()}
        if not any(listed.values()):
            if (index := _table(document, "task").get("index", 0)) not in (0, "0"):
                raise ClusterError(
                    f"task.index is {brief(index)}, but cluster lists no tasks. List them all."
                )
            return "it lists no tasks"
        chiefs = [*listed.get("chief", ()), *listed.get("master", ())]
        if len(chiefs) > 1:
            raise ClusterError(f"cluster lists {len(chiefs)} chiefs, and a job has at most one.")
        kind, index = _own_task(_table(document, "task"), listed)
        specs = dict.fromkeys(roles.JOBS, JobSpec(replicas=0))
        for job in dict.fromkeys(_JOBS.values()):
            targets = [target for each in _JOBS if _JOBS[each] == job for target in listed.get(each, ())]
            # No task connects to an evaluator, so it need not be listed.
            replicas = len(targets) or (index + 1 if job == _JOBS[kind] else 0)
            specs[job] = JobSpec(name=job, replicas=replicas, targets=targets)
        if not specs["worker"].replicas:
            raise ClusterError("cluster lists no chief and no worker. Add one.")
        roles.check_startable(specs)
    mode = "async" if specs["ps"].replicas else "sync"
    task = index + len(chiefs) if kind == "worker" else index
    trains = _JOBS[kind] == "worker"
    return Claim(
        rank=task if trains else 0,
        world_size=specs["worker"].replicas if trains else 1,
        coordinator=specs["worker"].addresses[0],
        fields={
            "mode": mode,
            "job": roles.WORKER_ROLES[mode] if trains else _JOBS[kind],
            "task": task,
            **specs,
        },
    )


def _table(document: dict[str, Any], key: str) -> dict[str, Any]:
    table = {} if document.get(key) is None else document[key]
    if not isinstance(table, dict):
        raise ClusterError(f"{key} is {brief(table)}. Give a JSON object.")
    return table


def _targets(kind: str, value: Any) -> tuple[str, ...]:
    checks.check_choice("A key of cluster", kind, _JOBS)
    if isinstance(value, dict) and set(value) == set(map(str, range(len(value)))):
        value = [value[str(index)] for index in range(len(value))]
    if not isinstance(value, list):
        raise ClusterError(f'cluster.{kind} is {brief(value)}. List every task, as in ["node1:2222"].')
    with checks.prefixing(f"cluster.{kind}: "):
        return JobSpec(targets=value).targets


def _own_task(task: dict[str, Any], listed: dict[str, tuple[str, ...]]) -> tuple[str, int]:
    if not task and sum(map(len, listed.values())) == 1:
        return next(kind for kind, targets in listed.items() if targets), 0
    if "type" not in task:
        raise ClusterError('task.type is missing. Add "task": {"type": "worker", "index": 0}.')
    kind = task["type"]
    checks.check_choice("task.type", kind, _JOBS)
    count = len(listed.get(kind, ()))
    index: Any = task.get("index", 0 if count <= 1 else None)
    if isinstance(index, str) and index.isascii() and index.isdigit() and len(index) < 10:
        index = int(index)
    checks.check_count("task.index", index)
    if index >= count and (count or kind != "evaluator"):
        raise ClusterError(f"task.index is {index}, but cluster.{kind} lists {count} tasks. Count from 0.")
    return kind, index
