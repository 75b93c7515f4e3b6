from conformance_jobs import JOBS, REPEATS, conformance_test

# A sharded PyTorch tensor needs a process for each device.
SHARDING_JOBS = [(1, 1, True), (3, 1, False), (4, 1, True), (8, 1, True)]

test_conformance = conformance_test("torch", JOBS, SHARDING_JOBS, dear=REPEATS)
