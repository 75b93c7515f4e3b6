"""Runs the checks beside this file in real jobs."""

import functools
from pathlib import Path

import pytest

from distcore.testing import check_names, run_checks

FILES = [Path(__file__).with_name(name) for name in ("collective_checks.py", "training_checks.py")]
SHARDING = [Path(__file__).with_name("sharding_checks.py")]
KERNEL = [Path(__file__).with_name("kernel_checks.py")]
GUARDS = [Path(__file__).with_name(name) for name in ("guard_checks.py", "property_checks.py")]
SHARED = [
    Path(__file__).parents[1] / "support" / f"{name}_checks.py" for name in ("deadlock", "thread", "soak")
]


JOBS = {(3, 1): FILES + SHARED + KERNEL, (2, 2): FILES + SHARDING, (2, 2, "own code"): GUARDS}
"""By processes and devices per process. Gloo prints a line when a program's own code uses a new group."""


@functools.cache
def report(job):
    return run_checks("jax", JOBS[job], processes=job[0], devices_per_process=job[1])


@pytest.mark.parametrize(
    ("job", "name"), [(job, name) for job, files in JOBS.items() for name in check_names(files)], ids=str
)
def test_check(job, name):
    report(job).require(name)


@pytest.mark.parametrize("job", [(3, 1), (2, 2)], ids=str)
def test_the_job_prints_nothing(job):
    assert report(job).output == ""
