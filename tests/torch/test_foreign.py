"""Other people's checkpoints under plans."""

import functools
from pathlib import Path

import pytest

from distcore.testing import check_names, run_checks

FOREIGN, PRETRAINED, MORE = (
    Path(__file__).with_name("checks") / f"{name}.py" for name in ("foreign", "pretrained", "more_pretrained")
)
# By the number of processes, and whether the job needs --full. A hybrid plan needs four.
JOBS = {(2, False): [FOREIGN, PRETRAINED], (2, True): [MORE], (4, True): [FOREIGN]}


@functools.cache
def report(job):
    return run_checks("torch", JOBS[job], processes=job[0])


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
