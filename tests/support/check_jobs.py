"""Turning files of checks into pytest tests.

A job is launched once, when its first test runs, and with only the checks that pytest has selected. So no
check may depend on an earlier one.
"""

import time
from pathlib import Path

import attrs
import pytest

from distcore.testing import Report, check_names, run_checks

SUPPORT = Path(__file__).parent
SECONDS = pytest.StashKey[float]()
"""What `--durations` charges a test with, if that is not the time for which it ran."""


def selected(session, name):
    """Return the values that the selected tests have for a parameter, in order."""
    parameters = [item.callspec.params for item in session.items if hasattr(item, "callspec")]
    return [each[name] for each in parameters if name in each]


@attrs.define(eq=False)
class Job:
    backend: str
    files: list = attrs.field(factory=list, converter=list)
    processes: int = 1
    devices: int = 1
    """In each process."""
    kernel: bool = True
    """Whether the shared-memory kernel is on."""
    tracer: str | None = None
    full: list = attrs.field(factory=list, converter=list)
    """Further files, whose checks run only with --full."""
    timeout: float = 880
    _report: Report | None = attrs.field(default=None, init=False)
    _overhead: float = attrs.field(default=0.0, init=False)

    def __str__(self):
        return f"{self.processes}x{self.devices}-{'kernel' if self.kernel else 'engine'}"

    def report(self, session):
        """Run the selected checks, or all if none is selected, unless that has been done."""
        if self._report is None:
            names = [name for job, name in selected(session, "check") if job is self]
            start = time.perf_counter()
            self._report = report = run_checks(
                self.backend,
                self.files + self.full,
                processes=self.processes,
                devices_per_process=self.devices,
                shared_memory=self.kernel,
                tracer=self.tracer,
                select=names or check_names(self.files),
                timeout=self.timeout,
            )
            self._overhead = time.perf_counter() - start - sum(report.seconds.values())
        return self._report

    def seconds(self, name):
        """Return what a check took, with an equal share of what it took to start and end the job."""
        return self._report.seconds.get(name, 0) + self._overhead / len(self._report.failures)


def checks_test(*jobs):
    """Return a test with a case for each check of each job."""
    cases = []
    for job in jobs:
        names, always = check_names(job.files + job.full), check_names(job.files)
        assert len(set(names)) == len(names), f"Two checks of the job {job} have the same name."
        cases += [
            pytest.param((job, name), id=f"{job}-{name}", marks=[pytest.mark.full] * (name not in always))
            for name in names
        ]

    @pytest.mark.parametrize("check", cases)
    def test(request, check):
        job, name = check
        report = job.report(request.session)
        request.node.stash[SECONDS] = job.seconds(name)
        report.require(name)

    return test
