import functools
from pathlib import Path

import pytest

from distcore.testing import check_names, run_checks

FILE = Path(__file__).with_name("plan_checks.py")


@functools.cache
def report():
    return run_checks("tensorflow", FILE, processes=4, timeout=580)


@pytest.mark.timeout(600)
@pytest.mark.parametrize("name", check_names(FILE))
def test_in_a_job(name):
    report().require(name)
