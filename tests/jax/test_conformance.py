from conformance_jobs import FULL, STAGES, conformance_test

test_conformance = conformance_test(
    "jax",
    always={"processes": "2x1 3x1-engine", "sharding": "1x8", "algorithms": "1x4 3x1-engine"},
    full=FULL | {"processes": FULL["processes"] + " 2x2", "sharding": "4x1"},
    tracer="jax:jit",
    slow={"3x1-engine": STAGES},
)
