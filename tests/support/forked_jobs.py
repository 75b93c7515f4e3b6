"""Running many small cluster jobs for the price of one import of their framework.

A function `job_*(module, folder)`, of a module or of its `shared` one, describes a job. Every task calls it,
in a process that is forked after the import. No launcher watches them, so each has to end by itself.
"""

import ast
import functools
import importlib
import sys
import tempfile
import time
from pathlib import Path

from launching import Forked, call_apart

import distcore as dc
from distcore.cluster import JobSpec
from distcore.cluster.address import several_free

_SECONDS = 150


def cluster(servers=2, workers=2, **specs):
    targets = several_free(servers + workers)
    return dc.Cluster(
        ps=JobSpec(name="ps", replicas=servers, targets=targets[:servers], **specs.get("ps", {})),
        worker=JobSpec(name="worker", replicas=workers, targets=targets[servers:], **specs.get("worker", {})),
    )


def on(**layout):
    """Give a job another cluster than two servers and two workers."""

    def describe(job):
        job.layout = layout
        return job

    return describe


def job_names(path):
    functions = [node for node in ast.parse(Path(path).read_text()).body if isinstance(node, ast.FunctionDef)]
    return [each.name.removeprefix("job_") for each in functions if each.name.startswith("job_")]


@functools.cache
def run(path, *names):
    """Return each job's endings by task, such as "ps 0". The jobs share a folder, and run in order."""
    with tempfile.TemporaryDirectory() as folder:
        return call_apart(_run_jobs, path, names, Path(folder), timeout=_SECONDS * (1 + len(names)))


def require_success(endings):
    told = "\n".join(f"--- {task}: {ending}" for task, ending in endings.items())
    assert all(each.code == 0 and "Traceback" not in each.output for each in endings.values()), told


def wait_for(path):
    deadline = time.monotonic() + _SECONDS / 2
    while not path.exists():
        assert time.monotonic() < deadline, f"{path.name} did not appear"
        time.sleep(0.01)


def _run_job(module, name, folder):
    job = getattr(module, name, None) or getattr(module.shared, name)
    tasks = cluster(**getattr(job, "layout", {})).tasks()
    processes = {str(task): Forked(job, module, folder, environ=task.environ) for task in tasks}
    deadline = time.monotonic() + _SECONDS
    while time.monotonic() < deadline and any(
        p.code is None and not p.is_stopped for p in processes.values()
    ):
        time.sleep(0.02)
    endings = {task: process.ending() for task, process in processes.items()}
    for process in processes.values():
        process.close()
    return endings


def _run_jobs(path, names, folder):
    sys.path.append(str(Path(path).parent))
    module = importlib.import_module(Path(path).stem)
    return {name: _run_job(module, f"job_{name}", folder) for name in names}
