"""The checks of plans and checkpoints, in one job of four processes."""

import functools
from pathlib import Path

import pytest

from distcore.testing import CHECKPOINT_SUITE, check_names, run_checks

TOPICS = ("models", "state", "loops", "passes", "parameters", "gradients", "checkpoints")
FILES = [*(Path(__file__).with_name("checks") / f"plan_{name}.py" for name in TOPICS), *CHECKPOINT_SUITE]
FILES.append(Path(__file__).parents[1] / "support" / "released" / "released_checks.py")


@functools.cache
def report():
    return run_checks("torch", FILES, processes=4)


@pytest.mark.parametrize("name", check_names(FILES))
def test_check(name):
    report().require(name)
