"""Batches that look whole, against one device."""

from pathlib import Path

from check_jobs import Job, checks_test

OPERATIONS, MODELS, DRAWS, HABITS, TRANSFORMERS, MORE_TRANSFORMERS = (
    Path(__file__).with_name("checks") / f"batch_{name}.py"
    for name in ("operations", "models", "draws", "habits", "transformers", "more_transformers")
)

test_check = checks_test(
    Job("torch", [HABITS, MODELS, DRAWS, TRANSFORMERS], 2, full=[OPERATIONS, MORE_TRANSFORMERS]),
    Job(
        "torch", [OPERATIONS], 3, kernel=False, full=[MODELS, DRAWS, HABITS, TRANSFORMERS, MORE_TRANSFORMERS]
    ),
    Job("torch", [], 4, full=[OPERATIONS, MODELS, DRAWS, HABITS]),  # A hybrid plan needs four.
)
