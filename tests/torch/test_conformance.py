from conformance_jobs import FULL, conformance_test

test_conformance = conformance_test(
    "torch",
    always={
        "processes": "1x1 2x1 3x1-engine",
        "sharding": "1x1 3x1-engine 4x1",  # A sharded PyTorch tensor needs a process for each device.
        "algorithms": "1x1 2x2 3x1-engine",
    },
    full=FULL | {"sharding": "8x1"},
    # The stages are the core's work, which is the same in every job.
    slow={job: ["every_algorithm_with_every_stage"] for job in ("3x1-engine", "4x1")},
)
