from conformance_jobs import FULL, conformance_test

test_conformance = conformance_test(
    "tensorflow",
    # DTensor's time grows with the devices, so eight are left to --full and to the other backends.
    always={"processes": "1x1 2x1 3x1-engine", "sharding": "1x4", "algorithms": "1x4 3x1-engine"},
    full=FULL | {"sharding": "1x8 4x1"},
    tracer="tensorflow:function",
    # The stages are the core's work, which is the same in every job.
    slow={"3x1-engine": ["every_algorithm_with_every_stage"]},
)
