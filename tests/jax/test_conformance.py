from pathlib import Path

from conformance_jobs import FULL, STAGES, conformance_test

test_conformance = conformance_test(
    "jax",
    always={"processes": "2x1 3x1-engine", "sharding": "1x8", "algorithms": "1x4 3x1-engine"},
    full=FULL | {"processes": FULL["processes"] + " 2x2", "sharding": "4x1"},
    tracer="jax:jit",
    own={"3x1-engine": [Path(__file__).with_name("checks") / "control_budget.py"]},
    slow={"3x1-engine": STAGES},
)
