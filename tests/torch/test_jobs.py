"""The files in checks/ other than those of plans, in one job for each number of processes."""

from pathlib import Path

from check_jobs import SUPPORT, Job, checks_test
from shared_jobs import DEADLOCKS, GRADIENTS, REPLICAS, SOAK, SUMS, THREADS, soak_test


def own(*names):
    return [Path(__file__).with_name("checks") / f"{name}.py" for name in names]


BASICS = [*own("backward", "loaders", "models", "runtime"), GRADIENTS, SUMS]
SHARDED = own("sharded")
FILES = own("loader_positions", "checkpoint_manager", "foreign", "pretrained")
OPERATIONS, BATCHES = own("batch_operations"), own("batch_habits", "batch_models", "batch_draws")
TRANSFORMERS, MORE_TRANSFORMERS = own("batch_transformers"), own("batch_more_transformers")

test_check = checks_test(
    Job("torch", [*own("loader_positions", "scopes"), SUPPORT / "gpu_stand_ins.py"]),
    Job(
        "torch",
        [*BASICS, THREADS, *own("scopes"), *FILES, *BATCHES, *TRANSFORMERS],
        processes=2,
        full=[*OPERATIONS, *MORE_TRANSFORMERS, *own("more_pretrained")],
    ),
    Job(
        "torch",
        [DEADLOCKS, SOAK, *BASICS, *SHARDED, *OPERATIONS, *own("steady")],
        processes=3,
        kernel=False,
        full=[*BATCHES, *TRANSFORMERS, *MORE_TRANSFORMERS],
    ),
    # A mesh with two real axes needs four, as does a hybrid plan.
    Job(
        "torch",
        [DEADLOCKS, SOAK, *SHARDED, *own("steady_hybrid")],
        processes=4,
        full=[*OPERATIONS, *BATCHES, *own("foreign"), REPLICAS, *own("drift")],
    ),
)
test_many_mixed_collectives_leave_nothing_behind = soak_test("torch")
