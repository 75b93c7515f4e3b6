"""Orbax's checkpoints under plans, and padding in other libraries' files."""

import functools
from pathlib import Path

import pytest

from distcore.testing import check_names, run_checks

FILES = [Path(__file__).with_name("foreign_checks.py")]


@functools.cache
def report():
    return run_checks("jax", FILES, processes=2, devices_per_process=2)


@pytest.mark.parametrize("name", check_names(FILES))
def test_check(name):
    report().require(name)
