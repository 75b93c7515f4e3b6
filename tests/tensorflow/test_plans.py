import functools
from pathlib import Path

import pytest

from distcore.testing import CHECKPOINT_SUITE, check_names, run_checks

# Checkpoints first: the plan checks build twins on rank 0, after which Keras names layers differently there.
FILES = [*(Path(__file__).with_name(f"{n}_checks.py") for n in ("checkpoint", "plan")), *CHECKPOINT_SUITE]
FILES.insert(0, Path(__file__).parents[1] / "support" / "released" / "released_checks.py")


@functools.cache
def report():
    return run_checks("tensorflow", FILES, processes=4, timeout=580)


@pytest.mark.timeout(600)
@pytest.mark.parametrize("name", check_names(FILES))
def test_in_a_job(name):
    report().require(name)
