from conformance_jobs import FULL, SUITES, conformance_test

from distcore.testing import check_names

# DTensor's time grows with the devices. Eight add meshes of three axes, which these checks draw.
ON_EIGHT = "every_device_gets_its_part", "reshard_there_and_back"

test_conformance = conformance_test(
    "tensorflow",
    always={"processes": "1x1 2x1 3x1-engine", "sharding": "1x4 1x8", "algorithms": "1x4 3x1-engine"},
    full=FULL | {"sharding": "4x1"},
    tracer="tensorflow:function",
    slow={
        "1x8": [name for name in check_names(SUITES["sharding"]) if name not in ON_EIGHT],
        # The stages are the core's work, which is the same in every job.
        "3x1-engine": ["every_algorithm_with_every_stage"],
    },
)
