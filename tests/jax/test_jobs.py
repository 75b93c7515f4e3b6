"""Runs the checks beside this file in real jobs."""

from pathlib import Path

import pytest
from check_jobs import Job, checks_test

FILES = [Path(__file__).with_name(name) for name in ("collective_checks.py", "training_checks.py")]
SHARDING = [Path(__file__).with_name("sharding_checks.py")]
KERNEL = [Path(__file__).with_name("kernel_checks.py")]
GUARDS = [Path(__file__).with_name(name) for name in ("guard_checks.py", "property_checks.py")]
SHARED = [
    Path(__file__).parents[1] / "support" / f"{name}_checks.py" for name in ("deadlock", "thread", "soak")
]


SILENT = [Job("jax", FILES + SHARED + KERNEL, 3), Job("jax", FILES + SHARDING, 2, 2)]

# Gloo prints a line when a program's own code uses a new group.
test_check = checks_test(*SILENT, Job("jax", GUARDS, 2, 2))


@pytest.mark.parametrize("job", SILENT, ids=str)
def test_the_job_prints_nothing(request, job):
    assert job.report(request.session).output == ""
