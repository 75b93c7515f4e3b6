"""Every kind of failure, and recovery from it. `tox -e faults` runs this file."""

from fault_suite import fault_tests
from recovery_runs import killed_test, shrinking_test

TestFaults = fault_tests(
    "jax",
    [
        "exception-collective-shared-rank1",
        "kill-fsdp-engine-rank0-saves",
        "exit-tensor-engine-rank0",
        "skip-tensor-shared-rank1",
        "finish-tensor-engine-rank0",
    ],
    tracer="jax:jit",
)

test_a_run_killed_three_times_ends_with_the_same_bits = killed_test("jax")
test_a_run_that_shrinks_ends_with_the_same_loss = shrinking_test("jax")
