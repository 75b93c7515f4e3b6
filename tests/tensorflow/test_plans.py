from pathlib import Path

from check_jobs import Job, checks_test
from shared_jobs import RELEASED

from distcore.testing import CHECKPOINT_SUITE

# Checkpoints first: the plan checks build twins on rank 0, after which Keras names layers differently there.
FILES = [*(Path(__file__).with_name("checks") / f"{n}.py" for n in ("checkpoint", "plan")), *CHECKPOINT_SUITE]
FILES = [RELEASED, *FILES, Path(__file__).with_name("checks") / "gpu_routes.py"]


test_check = checks_test(Job("tensorflow", FILES, 4))
