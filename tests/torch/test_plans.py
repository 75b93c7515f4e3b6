"""The checks of plans, in one job of four processes."""

import functools
from pathlib import Path

import pytest

from distcore.testing import check_names, run_checks

FILES = [Path(__file__).with_name("checks") / f"plan_{name}.py" for name in ("models", "state", "loops")]


@functools.cache
def report():
    return run_checks("torch", FILES, processes=4)


@pytest.mark.parametrize("name", check_names(FILES))
def test_check(name):
    report().require(name)
