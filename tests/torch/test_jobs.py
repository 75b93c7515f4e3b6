"""The files in checks/, on three processes without shared memory, and on two or four with it."""

from pathlib import Path

from check_jobs import Job, checks_test

*FILES, SHARDED = (
    Path(__file__).with_name("checks") / f"{name}.py"
    for name in ("backward", "loaders", "models", "runtime", "sharded")
)
DEADLOCKS, THREADS, SOAK, GRADIENTS = (
    Path(__file__).parents[1] / "support" / f"{name}_checks.py"
    for name in ("deadlock", "thread", "soak", "gradient")
)

test_check = checks_test(
    Job("torch", [*FILES, THREADS, GRADIENTS], 2),
    Job("torch", [DEADLOCKS, SOAK, *FILES, SHARDED, GRADIENTS], 3, kernel=False),
    Job("torch", [DEADLOCKS, SOAK, SHARDED], 4),  # A mesh with two real axes needs four.
)
