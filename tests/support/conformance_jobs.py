"""Turns the conformance suite into pytest tests for one backend."""

import functools

import pytest

from distcore.testing import check_names, run_checks

# Processes, devices per process, and whether the shared-memory kernel is on.
JOBS = [(1, 1, True), *((processes, 1, kernel) for processes in (2, 3, 4) for kernel in (True, False))]


def conformance_test(backend, jobs=JOBS, tracer=None):
    @functools.cache
    def report(processes, devices, kernel):
        return run_checks(
            backend,
            processes=processes,
            devices_per_process=devices,
            shared_memory=kernel,
            tracer=tracer,
            timeout=580,
        )

    @pytest.mark.timeout(600)
    @pytest.mark.parametrize("name", check_names())
    @pytest.mark.parametrize(
        "job", jobs, ids=lambda job: f"{job[0]}x{job[1]}-{'kernel' if job[2] else 'engine'}"
    )
    def test(job, name):
        report(*job).require(name)

    return test
