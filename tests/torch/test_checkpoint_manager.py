from pathlib import Path

import pytest

from distcore.testing import check_names, run_checks

LOADERS = Path(__file__).with_name("checks") / "loader_positions.py"
CHECKS = [Path(__file__).with_name("checks") / "checkpoint_manager.py", LOADERS]


@pytest.fixture(scope="module")
def report():
    return run_checks("torch", CHECKS, processes=2, timeout=300)


@pytest.mark.parametrize("name", check_names(CHECKS))
def test_manager(report, name):
    report.require(name)


@pytest.mark.parametrize("name", check_names(LOADERS))
def test_in_one_process(name):
    run_checks("torch", LOADERS, select=name, timeout=300).require(name)
