"""Batches that look whole, against one device."""

import functools
from pathlib import Path

import pytest

from distcore.testing import check_names, run_checks

OPERATIONS, MODELS, DRAWS, HABITS, TRANSFORMERS, MORE_TRANSFORMERS = (
    Path(__file__).with_name("checks") / f"batch_{name}.py"
    for name in ("operations", "models", "draws", "habits", "transformers", "more_transformers")
)
# By the number of processes, and whether the job needs --full. A hybrid plan needs four.
JOBS = {
    (2, False): [HABITS, MODELS, DRAWS, TRANSFORMERS],
    (3, False): [OPERATIONS],
    (2, True): [OPERATIONS, MORE_TRANSFORMERS],
    (3, True): [MODELS, DRAWS, HABITS, TRANSFORMERS, MORE_TRANSFORMERS],
    (4, True): [OPERATIONS, MODELS, DRAWS, HABITS],
}


@functools.cache
def report(job):
    return run_checks("torch", JOBS[job], processes=job[0], shared_memory=job[0] != 3)


@pytest.mark.parametrize(
    ("job", "name"),
    [
        pytest.param(job, name, id=f"{job[0]}-{name}", marks=[pytest.mark.full] * job[1])
        for job, files in JOBS.items()
        for name in check_names(files)
    ],
)
def test_check(job, name):
    report(job).require(name)
