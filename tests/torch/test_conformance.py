from conformance_jobs import JOBS, REPEATS, conformance_test, remaining_algorithms_test

# A sharded PyTorch tensor needs a process for each device.
SHARDING_JOBS = [(1, 1, True), (3, 1, False), (4, 1, True), (8, 1, True)]
ALGORITHMS = [(1, 1, True), (3, 1, False), (4, 1, True), (1, 8, True), (2, 2, True)]

test_conformance = conformance_test(
    "torch", JOBS, SHARDING_JOBS, dear=[*REPEATS, (8, 1, True)], algorithm_jobs=ALGORITHMS
)
test_algorithms = remaining_algorithms_test("torch", ALGORITHMS)
