"""The files in checks/, on three processes without shared memory, and on two or four with it."""

import functools
from pathlib import Path

import pytest

from distcore.testing import check_names, run_checks

*FILES, SHARDED = (
    Path(__file__).with_name("checks") / f"{name}.py"
    for name in ("backward", "loaders", "models", "runtime", "sharded")
)
DEADLOCKS, THREADS, SOAK, GRADIENTS = (
    Path(__file__).parents[1] / "support" / f"{name}_checks.py"
    for name in ("deadlock", "thread", "soak", "gradient")
)
# A mesh with two real axes needs four.
JOBS = {
    2: [*FILES, THREADS, GRADIENTS],
    3: [DEADLOCKS, SOAK, *FILES, SHARDED, GRADIENTS],
    4: [DEADLOCKS, SOAK, SHARDED],
}


@functools.cache
def report(processes):
    return run_checks("torch", JOBS[processes], processes=processes, shared_memory=processes != 3)


@pytest.mark.parametrize(("processes", "name"), [(n, name) for n in JOBS for name in check_names(JOBS[n])])
def test_check(processes, name):
    report(processes).require(name)
