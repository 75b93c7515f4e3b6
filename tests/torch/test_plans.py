"""The checks of plans and checkpoints, in one job of four processes."""

from pathlib import Path

from check_jobs import Job, checks_test
from shared_jobs import RELEASED

from distcore.testing import CHECKPOINT_SUITE

TOPICS = ("models", "state", "loops", "passes", "parameters", "gradients", "checkpoints")
FILES = [*(Path(__file__).with_name("checks") / f"plan_{name}.py" for name in TOPICS), *CHECKPOINT_SUITE]
FILES.append(RELEASED)


test_check = checks_test(Job("torch", FILES, 4))
