"""The files in checks/, on two processes with shared memory and on three without."""

import functools
from pathlib import Path

import pytest

from distcore.testing import check_names, run_checks

FILES = [Path(__file__).with_name("checks") / f"{name}.py" for name in ("backward", "models", "runtime")]


@functools.cache
def report(processes):
    return run_checks("torch", FILES, processes=processes, shared_memory=processes == 2)


@pytest.mark.parametrize("name", check_names(FILES))
@pytest.mark.parametrize("processes", [2, 3])
def test_check(processes, name):
    report(processes).require(name)
