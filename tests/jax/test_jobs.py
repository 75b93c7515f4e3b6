"""Runs the checks beside this file in real jobs."""

from pathlib import Path

import pytest

from distcore.testing import check_names, run_checks

FILES = [Path(__file__).with_name(name) for name in ("collective_checks.py", "training_checks.py")]


@pytest.fixture(scope="module", params=[(3, 1), (2, 2)], ids=["3 processes", "2 processes of 2 devices"])
def report(request):
    processes, devices = request.param
    return run_checks("jax", FILES, processes=processes, devices_per_process=devices)


@pytest.mark.parametrize("name", check_names(FILES))
def test_check(report, name):
    report.require(name)


def test_the_job_prints_nothing(report):
    assert report.output == ""
