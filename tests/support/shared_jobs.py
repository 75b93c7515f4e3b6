"""The files of checks that every framework runs, beside the conformance suite."""

import os

import pytest
from check_jobs import SUPPORT, Job

DEADLOCKS, GRADIENTS, REPLICAS, SOAK, SUMS, THREADS = (
    SUPPORT / f"{name}_checks.py" for name in ("deadlock", "gradient", "replica", "soak", "sum", "thread")
)
RELEASED = SUPPORT / "released" / "released_checks.py"


def soak_test(backend):
    """Return the long form of the soak check, on four processes that share two cores."""

    @pytest.mark.full
    @pytest.mark.timeout(3600)
    def test(monkeypatch):
        monkeypatch.setenv("SOAK_CALLS", "100000")
        cores = os.sched_getaffinity(0)
        os.sched_setaffinity(0, sorted(cores)[:2])
        try:
            report = Job(backend, [SOAK], 4, timeout=3400).run()
        finally:
            os.sched_setaffinity(0, cores)
        print(report.output)
        report.require("many_mixed_collectives_leave_nothing_behind")

    return test
