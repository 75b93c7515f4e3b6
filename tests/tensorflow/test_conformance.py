from conformance_jobs import JOBS, REPEATS, conformance_test

test_conformance = conformance_test(
    "tensorflow", JOBS, [(1, 8, True), (4, 1, True)], "tensorflow:function", REPEATS
)
