import os
import subprocess
import sys
from pathlib import Path

from role_runs import synchronous_test

test_an_evaluator_follows_synchronous_workers = synchronous_test("jax")


def test_placement():
    here = Path(__file__).parent
    environ = os.environ | {"PYTHONPATH": str(here.parent / "support")}
    command = [sys.executable, here / "jax_placement.py"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, env=environ)
    assert done.returncode == 0, done.stderr
