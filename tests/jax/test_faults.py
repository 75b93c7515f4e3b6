from fault_suite import fault_tests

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
