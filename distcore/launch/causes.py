"""Finding the root cause of a job's failure among the secondary ones, and its traceback."""

import math
import re
import signal
import time
from collections.abc import Mapping, Sequence

import attrs

from distcore.control.reports import FailureReport, Inbox
from distcore.launch.job import Worker
from distcore.launch.outcome import Outcome

SECONDARY_SECONDS = 8.0
"""After a failure that may be secondary, how long to wait for the process that caused it to exit."""

_MAX_LINES = 120
_LINES_WITHOUT_TRACEBACK = 20
_MAX_LINE_LENGTH = 2000
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_OPENING = re.compile(r"Traceback \(most recent call last\):$|^Fatal Python error: ")
_CHAIN = re.compile("During handling of the above exception|The above exception was the direct cause")
_BLANK = re.compile(r"(\[rank\d+\]:)?")  # PyTorch puts the rank before every line of a traceback.
_IGNORED = re.compile("^Exception ignored ")


class RootCause:
    """Searches the reports and exits of this node's processes for the first failure that is not secondary."""

    def __init__(self, workers: Sequence[Worker], inbox: Inbox) -> None:
        self.failure: Outcome | None = None
        self._workers = {worker.name: worker for worker in workers}
        self._names = {worker.rank: worker.name for worker in workers}
        self._inbox = inbox
        self._reports: dict[str, FailureReport] = {}
        self._suspects: dict[str, None] = {}
        """Possible root causes, earliest first: they raised their own error, or failed with no report."""
        self._give_up_at = math.inf
        self._evidence_from = ""

    def examine(self, exits: Mapping[str, int], more_may_come: bool) -> None:
        """Set `failure` if the return codes so far, in their order, decide it."""
        for report in self._inbox.read():
            if name := self._names.get(report.rank):
                self._note(name, report)
        failed = [name for name, returncode in exits.items() if returncode]
        if self.failure or not failed:
            return
        self._suspects |= dict.fromkeys(name for name in failed if name not in self._reports)
        self._give_up_at = min(self._give_up_at, time.monotonic() + SECONDARY_SECONDS)
        patient = more_may_come and time.monotonic() < self._give_up_at
        suspects = [name for name in self._suspects if exits.get(name) != 0]
        if suspects and suspects[0] in exits:
            self.failure = self._own_failure(suspects[0], exits)
        elif suspects and not patient:
            self.failure = self._own_failure(next((n for n in suspects if n in exits), suspects[0]), exits)
        elif not suspects:
            culprits = self._reports[failed[0]].culprits
            left = all(exits.get(self._names.get(rank, "")) == 0 for rank in culprits)
            if left or not patient:
                self.failure = self._secondary_failure(failed[0], exits[failed[0]], culprits, left)

    def evidence(self, errors: Mapping[str, bytes]) -> list[str]:
        """Return what shows the cause of `failure`, given the end of each label's standard error."""
        if not self._evidence_from:
            return []
        if report := self._reports.get(self._evidence_from):
            unsaid = report.secondary and report.message not in report.traceback
            found = (report.traceback + report.message * unsaid).rstrip().split("\n")
        else:
            text = errors.get(self._workers[self._evidence_from].label, b"").decode(errors="backslashreplace")
            lines = [_COLOUR.sub("", line).rstrip().rpartition("\r")[2] for line in text.split("\n")]
            found = _traceback(lines) or [line for line in lines if line][-_LINES_WITHOUT_TRACEBACK:]
        heading = f"distcore: the first failure, on {self._evidence_from}:"
        return [heading, *(f"    {line}" for line in _shorten(found))] if any(found) else []

    def _note(self, name: str, report: FailureReport) -> None:
        # A process that reports again has survived its earlier error.
        self._reports.pop(name, None)
        self._suspects.pop(name, None)
        if not report.withdrawn:
            self._reports[name] = report
            if not report.secondary:
                self._suspects[name] = None

    def _own_failure(self, name: str, exits: Mapping[str, int]) -> Outcome:
        rank = self._workers[name].rank
        # SIGKILL comes from outside, so whatever the process last wrote would mislead.
        self._evidence_from = "" if exits.get(name) == -signal.SIGKILL and name not in self._reports else name
        if name not in exits:
            return Outcome(1, f"{name} raised an error and did not exit", rank=rank)
        return Outcome.of_process(name, exits[name], rank)

    def _secondary_failure(self, name: str, returncode: int, culprits: Sequence[int], left: bool) -> Outcome:
        self._evidence_from = name
        outcome = Outcome.of_process(name, returncode)
        if not culprits:
            return outcome
        others = f" and {len(culprits) - 1} more" * (len(culprits) > 1)
        fault = "left early" if left else f"{'were' if others else 'was'} late or gone"
        reason = f"rank {culprits[0]}{others} {fault}, so {outcome.reason}"
        return attrs.evolve(outcome, reason=reason, rank=culprits[0])


def _traceback(lines: list[str]) -> list[str]:
    """Return the last traceback with those chained to it, leaving out the ones of Python's shutdown."""
    start, end, before = None, len(lines), ""
    for index, line in enumerate(lines):
        continues = start is not None and _CHAIN.search(before)
        if _IGNORED.search(line) and start is not None:
            end = min(end, index)
        elif _OPENING.search(line) and not _IGNORED.search(before) and not continues:
            start, end = index, len(lines)
        before = before if _BLANK.fullmatch(line) else line
    return [] if start is None else "\n".join(lines[start:end]).rstrip().split("\n")


def _shorten(lines: list[str]) -> list[str]:
    if (extra := len(lines) - _MAX_LINES) > 0:
        lines = [*lines[: _MAX_LINES // 3], f"[{extra} more lines]", *lines[_MAX_LINES // 3 + extra :]]
    return [line[:_MAX_LINE_LENGTH].expandtabs() for line in lines]
