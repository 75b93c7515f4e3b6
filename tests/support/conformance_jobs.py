"""Turns the conformance suite into pytest tests for one backend."""

import functools

import pytest

from distcore.testing import LOOP_SUITE, PROCESS_SUITE, SHARDING_SUITE, check_names, run_checks

# Processes, devices per process, and whether the shared-memory kernel is on.
JOBS = [(1, 1, True), *((processes, 1, kernel) for processes in (2, 3, 4) for kernel in (True, False))]
# Without these, one job each still has 1, 2, 3 and 4 processes, and both paths are covered.
REPEATS = [(2, 1, False), (3, 1, True), (4, 1, False)]


def conformance_test(backend, jobs, sharding_jobs, tracer=None, dear=()):
    """A job in both lists is launched once. The `dear` ones run only with --full."""

    def files(job):
        return PROCESS_SUITE * (job in jobs) + (SHARDING_SUITE + LOOP_SUITE) * (job in sharding_jobs)

    @functools.cache
    def report(job):
        processes, devices, kernel = job
        options = {"processes": processes, "devices_per_process": devices, "shared_memory": kernel}
        return run_checks(backend, files(job), tracer=tracer, timeout=880, **options)

    cases = [
        pytest.param(
            job,
            name,
            id=f"{job[0]}x{job[1]}-{'kernel' if job[2] else 'engine'}-{name}",
            marks=[pytest.mark.full] * (job in dear),
        )
        for job in dict.fromkeys([*jobs, *sharding_jobs])
        for name in check_names(files(job))
    ]

    @pytest.mark.parametrize(("job", "name"), cases)
    def test(job, name):
        report(job).require(name)

    return test
