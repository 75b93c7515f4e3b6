from pathlib import Path

import pytest

from distcore.testing import check_names, run_checks

CHECKS = Path(__file__).with_name("checks") / "checkpoint_manager.py"


@pytest.fixture(scope="module")
def report():
    return run_checks("torch", CHECKS, processes=2, timeout=300)


@pytest.mark.parametrize("name", check_names(CHECKS))
def test_manager(report, name):
    report.require(name)
