from conformance_jobs import JOBS, REPEATS, conformance_test, remaining_algorithms_test

ALGORITHMS = [(3, 1, False), (1, 8, True)]

test_conformance = conformance_test(
    "tensorflow",
    JOBS,
    [(1, 8, True), (4, 1, True)],
    "tensorflow:function",
    [*REPEATS, (4, 1, True)],
    ALGORITHMS,
)
test_algorithms = remaining_algorithms_test("tensorflow", ALGORITHMS, "tensorflow:function")
