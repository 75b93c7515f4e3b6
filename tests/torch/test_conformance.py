from conformance_jobs import FULL, STAGES, conformance_test

test_conformance = conformance_test(
    "torch",
    always={
        "processes": "1x1 2x1 3x1-engine",
        "sharding": "1x1 4x1",  # A sharded PyTorch tensor needs a process for each device.
        "algorithms": "1x1 2x2 3x1-engine",
    },
    full=FULL | {"sharding": "3x1-engine 8x1"},
    slow={"3x1-engine": STAGES},
)
