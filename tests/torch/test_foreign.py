"""Other people's checkpoints under plans."""

from pathlib import Path

from check_jobs import Job, checks_test

FOREIGN, PRETRAINED, MORE = (
    Path(__file__).with_name("checks") / f"{name}.py" for name in ("foreign", "pretrained", "more_pretrained")
)

test_check = checks_test(
    Job("torch", [FOREIGN, PRETRAINED], 2, full=[MORE]),
    Job("torch", [], 4, full=[FOREIGN]),  # A hybrid plan needs four.
)
