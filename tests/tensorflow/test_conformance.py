from pathlib import Path

from conformance_jobs import FULL, STAGES, conformance_test

test_conformance = conformance_test(
    "tensorflow",
    always={"processes": "2x1 3x1-engine", "sharding": "1x4", "algorithms": "1x4 3x1-engine"},
    full=FULL | {"sharding": "1x8 4x1"},
    tracer="tensorflow:function",
    own={"3x1-engine": [Path(__file__).with_name("checks") / "control_budget.py"]},
    slow={"3x1-engine": [*STAGES, "fit_keeps_the_budget_of_control_exchanges"]},
)
