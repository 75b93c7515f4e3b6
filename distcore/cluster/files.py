"""Reading a cluster file, which is TOML."""

import os
from collections.abc import Callable
from typing import Any

import attrs

from distcore.cluster import checks, documents, roles
from distcore.cluster.job_spec import JobSpec
from distcore.errors import ClusterError
from distcore.reading import TomlReader, brief

VERSION = 1

_KEYS = ("version", *roles.JOBS, *documents.SETTINGS)
_EXAMPLE = "Write [worker], and below it replicas = 2."
_READER = TomlReader(
    noun="cluster",
    error=ClusterError,
    max_bytes=1 << 20,
    if_empty=_EXAMPLE,
    if_deep="A cluster file needs one table for each job, and no more.",
    hints=(
        (r"=\s*(True|False|TRUE|FALSE)\b", "Write true and false in lower case."),
        (r"""=\s*(\[\s*)?([A-Za-z/.~]|[\d.]+:)""", 'Put text in quotes, as in mode = "sync".'),
        (r"""=\s*"[^"]*\\""", "Put a path that has backslashes in single quotes."),
        (r"""=\s*\[.*["']\s*["']""", "Separate the items of a list with commas."),
    ),
)


def read(make: Callable[..., Any], path: str | os.PathLike[str]) -> Any:
    """Return the cluster in a file as worker 0 sees it. `make` takes the arguments of `Cluster`."""
    if not isinstance(path, str | os.PathLike):
        raise ClusterError(f"Give the path of a cluster file, not {brief(path)}.")
    source = os.fsdecode(path)
    with checks.prefixing(f"{source if source.isprintable() and len(source) < 300 else brief(source)}: "):
        document = _READER.read(source)
        _check_keys(document)
        specs = {job: _spec(job, document.get(job)) for job in roles.JOBS}
        if specs["worker"].replicas == 0:
            raise ClusterError(f"The cluster has no workers. {_EXAMPLE}")
        roles.check_startable(specs)
        settings: dict[str, Any] = {key: document[key] for key in documents.SETTINGS if key in document}
        mode = settings.setdefault("mode", "async" if specs["ps"].replicas else "sync")
        checks.check_choice("mode", mode, roles.MODES)
        settings.update(specs)
        cluster = make(job=roles.WORKER_ROLES[mode], **settings)
        for job, tasks in roles.own_processes(specs).items():
            if tasks:
                cluster.for_task(job, tasks[0])  # This raises if the cluster does not allow that role.
        return cluster


def _check_keys(document: dict[str, Any]) -> None:
    # The version comes first, since a newer format may have keys that this one lacks.
    version = document.get("version", VERSION)
    if type(version) is not int or version < 1:
        raise ClusterError(f"version is {brief(version)}. Write version = {VERSION}.")
    if version > VERSION:
        raise ClusterError(
            f"The file has version {brief(version)}, but this distcore reads only version {VERSION}. "
            "Upgrade distcore."
        )
    for key in document:
        if key in ("job", "task"):
            remedy = "The file describes every task; Cluster.from_file(path).for_task(job, task) picks one."
        elif key in documents.SPEC_KEYS:
            remedy = "Put it below the header of its job, such as [worker]."
        else:
            remedy = "" if key in _KEYS else checks.suggest(key, _KEYS)
        if remedy:
            raise ClusterError(f"Unknown key {brief(key)}. {remedy}")


def _spec(job: str, table: Any) -> JobSpec:
    if table is None:
        return JobSpec(replicas=0)
    spec = documents.spec_from_table(job, table, _KEYS)
    return attrs.evolve(
        spec, name=table.get("name", job), replicas=table.get("replicas", len(spec.targets) or 1)
    )
