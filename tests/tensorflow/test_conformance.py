from conformance_jobs import FULL, STAGES, conformance_test

test_conformance = conformance_test(
    "tensorflow",
    always={"processes": "2x1 3x1-engine", "sharding": "1x4", "algorithms": "1x4 3x1-engine"},
    full=FULL | {"sharding": "1x8 4x1"},
    tracer="tensorflow:function",
    slow={"3x1-engine": STAGES},
)
