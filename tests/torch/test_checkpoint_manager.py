from pathlib import Path

from check_jobs import Job, checks_test

LOADERS = Path(__file__).with_name("checks") / "loader_positions.py"
CHECKS = [Path(__file__).with_name("checks") / "checkpoint_manager.py", LOADERS]


test_check = checks_test(Job("torch", CHECKS, 2), Job("torch", [LOADERS]))
