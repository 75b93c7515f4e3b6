"""Every kind of failure, and recovery from it. `tox -e faults` runs this file."""

from fault_suite import fault_tests
from recovery_runs import killed_test, shrinking_test

TestFaults = fault_tests(
    "torch",
    [
        "exception-collective-engine-rank1",
        "exception-sharded-engine-rank0-bare",
        "exit-collective-shared-rank0",
        "exit-collective-engine-rank1",
        "kill-collective-shared-rank1",
        "kill-collective-engine-rank0-saves",
        "skip-collective-shared-rank1",
        "stop-collective-engine-rank0",
        "kill-fsdp-shared-rank1",
        "skip-tensor-engine-rank1",
        "exit-sharded-engine-rank1",
        "stop-sharded-engine-rank1",
        "stop-exchange-shared-rank0",
        "orphan-collective-engine-rank1",
        "absent-collective-shared-rank1",
        "port-collective-shared-rank0",
        "gil-collective-shared-rank0",
        "finish-collective-engine-rank0",
        "kill-local-shared-rank1",
        "ctrl-c-collective-engine-rank1",
        "cut-collective-shared-rank2",
    ],
)

test_a_run_killed_three_times_ends_with_the_same_bits = killed_test("torch", in_ci=True)
test_a_run_that_shrinks_ends_with_the_same_loss = shrinking_test("torch")
