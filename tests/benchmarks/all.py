"""Run every benchmark, one after another. Given arguments, run only `run.py`, with those."""

import subprocess
import sys
from pathlib import Path

BACKENDS = ["torch", "jax", "tensorflow"]
COMMANDS = [
    ["run.py"],
    ["release.py", "7009973"],
    ["planning.py"],
    ["control.py"],
    ["checks.py", *BACKENDS, "--steps", "400"],
    ["memory.py", *BACKENDS],
    ["checkpoint.py", "torch", "jax"],
    ["foreign.py", *BACKENDS],
    ["checkpoint_s3.py"],
]

if __name__ == "__main__":
    commands = [["run.py", *sys.argv[1:]]] if sys.argv[1:] else COMMANDS
    here = Path(__file__).parent
    sys.exit(any([subprocess.call([sys.executable, here / name, *rest]) for name, *rest in commands]))  # noqa: C419
