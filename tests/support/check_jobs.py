"""Turning files of checks into pytest tests.

A job is launched when its first test runs, and with only the checks that pytest has selected. So no check may
depend on an earlier one.
"""

import time
from collections.abc import Sequence
from pathlib import Path

import attrs
import pytest

from distcore.testing import Report, check_names, run_checks

SUPPORT = Path(__file__).parent
SECONDS = pytest.StashKey[float]()
"""What `--durations` charges a test with, if that is not the time for which it ran."""
_MOST_LAUNCHES = 3


def selected(session, name):
    """Return the values that the selected tests have for a parameter, in order."""
    parameters = [item.callspec.params for item in session.items if hasattr(item, "callspec")]
    return [each[name] for each in parameters if name in each]


@attrs.define(eq=False)
class Job:
    backend: str
    files: Sequence[Path]
    processes: int = 1
    devices: int = 1
    """In each process."""
    kernel: bool = True
    """Whether the shared-memory kernel is on."""
    tracer: str | None = None
    full: Sequence[Path] = ()
    """Further files, whose checks run only with --full."""
    slow: Sequence[str] = ()
    """Checks of `files` that run only with --full."""
    timeout: float = 880
    _reports: list[Report] = attrs.field(factory=list, init=False)
    _outcomes: dict[str, tuple[Report, float]] = attrs.field(factory=dict, init=False)

    _run_checks = staticmethod(run_checks)

    def __str__(self):
        return f"{self.processes}x{self.devices}-{'kernel' if self.kernel else 'engine'}"

    def usual_checks(self):
        """Return the checks that run without --full."""
        return [name for name in check_names(self.files) if name not in self.slow]

    def run(self, select=""):
        return self._run_checks(
            self.backend,
            [*self.files, *self.full],
            processes=self.processes,
            devices_per_process=self.devices,
            shared_memory=self.kernel,
            tracer=self.tracer,
            select=select,
            timeout=self.timeout,
        )

    def outcome(self, session, name):
        """Return a check's report, and its seconds with an equal share of starting and ending the job."""
        if name not in self._outcomes:
            self._launch([each for each in self._selected(session) if each not in self._outcomes])
        return self._outcomes[name]

    def output(self, session):
        """Return what the ranks printed."""
        self.outcome(session, self._selected(session)[0])
        return "".join(report.output for report in self._reports)

    def _selected(self, session):
        return [name for job, name in selected(session, "check") if job is self] or self.usual_checks()

    def _launch(self, names):
        """If a check ends the job, it alone is to blame, and those after it wait for another launch."""
        start = time.perf_counter()
        self._reports.append(report := self.run(names))
        overhead = time.perf_counter() - start - sum(report.seconds.values())
        names = list(report.failures)
        last = next((n for n, name in enumerate(names) if _ended_the_job(report, name)), None)
        if last is not None and len(self._reports) < _MOST_LAUNCHES:
            del names[last + 1 :]
        for number, name in enumerate(names):
            own = attrs.evolve(report, exit_code=0) if last is not None and number < last else report
            self._outcomes[name] = own, report.seconds.get(name, 0) + overhead / len(names)


def _ended_the_job(report, name):
    signs = "did not finish", "Traceback (most recent call last)"
    return report.exit_code and any(sign in failure for failure in report.failures[name] for sign in signs)


def checks_test(*jobs):
    """Return a test with a case for each check of each job."""
    cases = []
    for job in jobs:
        names, always = check_names([*job.files, *job.full]), job.usual_checks()
        assert len(set(names)) == len(names), f"Two checks of the job {job} have the same name."
        cases += [
            pytest.param((job, name), id=f"{job}-{name}", marks=[pytest.mark.full] * (name not in always))
            for name in names
        ]

    @pytest.mark.parametrize("check", cases)
    def test(request, check):
        job, name = check
        report, request.node.stash[SECONDS] = job.outcome(request.session, name)
        report.require(name)

    return test
