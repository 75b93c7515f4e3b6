"""Turns the conformance suite into pytest tests for one backend."""

from importlib import metadata

from check_jobs import Job, checks_test

from distcore.testing import (
    ALGORITHM_SUITE,
    LOOP_SUITE,
    PROCESS_SUITE,
    SHARDING_SUITE,
)

# Later builds of XLA no longer know this flag, and abort on it.
_OLD_EMITTERS = any(each.version.startswith("0.10.") for each in metadata.distributions(name="jaxlib"))
QUICK_CODE = (
    "--xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1"
    + " --xla_cpu_use_fusion_emitters=false" * _OLD_EMITTERS
)
"""Half of a JAX job would go to optimising machine code, which has no bearing on how XLA splits a program."""

# Processes, devices per process, and whether the shared-memory kernel is on.
JOBS = [(1, 1, True), *((processes, 1, kernel) for processes in (2, 3, 4) for kernel in (True, False))]
# Without these, one job each still has 1, 2, 3 and 4 processes, and both paths are covered.
REPEATS = [(2, 1, False), (3, 1, True), (4, 1, False)]


ALGORITHM_JOBS = [
    (3, 1, False),
    (4, 1, True),
    (1, 8, True),
    (3, 1, True),
    (4, 1, False),
    (2, 2, True),
    (1, 1, True),
]


def conformance_test(backend, jobs, sharding_jobs, tracer=None, dear=(), algorithm_jobs=()):
    """A job in several lists is launched once. The `dear` ones run only with --full."""

    def files(job):
        sharding = (SHARDING_SUITE + LOOP_SUITE) * (job in sharding_jobs)
        return PROCESS_SUITE * (job in jobs) + sharding + ALGORITHM_SUITE * (job in algorithm_jobs)

    def describe(job):
        always, full = ((), files(job)) if job in dear else (files(job), ())
        return Job(backend, always, *job, tracer, full)

    return checks_test(*map(describe, dict.fromkeys([*jobs, *sharding_jobs, *algorithm_jobs])))


def remaining_algorithms_test(backend, done, tracer=None):
    """Run the algorithms on the jobs that CI leaves out."""
    jobs = [job for job in ALGORITHM_JOBS if job not in done]
    return conformance_test(backend, [], [], tracer, dear=jobs, algorithm_jobs=jobs)
