from conformance_jobs import JOBS, REPEATS, conformance_test

test_conformance = conformance_test(
    "jax", [*JOBS, (2, 2, True)], [(1, 8, True), (4, 1, True)], "jax:jit", [*REPEATS, (2, 2, True)]
)
