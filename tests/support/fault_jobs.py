"""Running cells of the fault suite with no launcher, so that each rank has to end by itself.

The ranks are forked after one import of the framework. Jobs overlap, as they mostly wait.
"""

import contextlib
import gc
import importlib
import os
import re
import signal
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import fault_program
from launching import Forked, call_apart

import distcore as dc
import distcore.runtime
from distcore.cluster.address import listen_at
from distcore.control.reports import Inbox

_JOB_SECONDS = 200
_STARTING_AT_ONCE = 2


class Ending(NamedTuple):
    """The times are in seconds since the fault."""

    code: int | None
    """None for a rank that had to be killed."""
    output: str
    named: float | None
    """When its output first named the victim as the cause."""
    ended: float | None


class Result(NamedTuple):
    endings: list[Ending]
    reports: list
    files: list[str]
    """What it left in its temporary folder."""
    orphans: bool

    def __str__(self):
        ranks = (
            f"--- rank {rank}: code {each.code}, after {each.named}, {each.ended} s\n{each.output[-3500:]}"
            for rank, each in enumerate(self.endings)
        )
        return "\n".join(ranks)


def blames(victim):
    """Return a pattern for the diagnoses that name a rank."""
    return rf"Rank {victim} (has died|failed at|left the job|did not (arrive|join|answer)|cannot be reached)"


def run(backend, cells):
    """Return each cell's `Result`."""
    with tempfile.TemporaryDirectory() as folder:
        return call_apart(_run_jobs, backend, cells, Path(folder), timeout=_JOB_SECONDS * (1 + len(cells)))


def leftovers(folder):
    """Return the files in a job's temporary folder, but for those that the frameworks put there."""
    theirs = "torchinductor", "__autograph", "__pycache__"
    return [each.name for each in Path(folder).iterdir() if not each.name.startswith(theirs)]


class _Job:
    def __init__(self, backend, cell, folder):
        self.cell, self.folder, self.result = cell, folder, None
        (folder / "tmp").mkdir(parents=True)
        self._resources = contextlib.ExitStack()
        self._inbox, self._reports = self._resources.enter_context(contextlib.closing(Inbox())), []
        self._deadline, self._named, self._ended = time.monotonic() + _JOB_SECONDS, {}, {}
        coordinator = str(address := dc.Address.free())
        if cell.fault == "port":
            self._resources.enter_context(listen_at(address))
        environ = cell.environ | {
            "DISTCORE_WORLD_SIZE": str(cell.ranks),
            "DISTCORE_COORDINATOR": coordinator,
            "DISTCORE_TOKEN": coordinator * 2,
            "DISTCORE_REPORTS": self._inbox.address,
            "TMPDIR": str(folder / "tmp"),
        }
        self._ranks = [
            Forked(fault_program.run, backend, cell, folder, environ=environ | {"DISTCORE_RANK": str(rank)})
            for rank in range(cell.ranks)
        ]

    @property
    def starting(self):
        return self.result is None and not (self.folder / "struck").exists()

    def poll(self):
        now, endings = time.monotonic(), [process.ending() for process in self._ranks]
        self._reports += self._inbox.read()
        for rank, ending in enumerate(endings):
            if re.search(blames(self.cell.victim), ending.output):
                self._named.setdefault(rank, now)
            if ending.code is not None:
                self._ended.setdefault(rank, now)
        # Ending a rank that sleeps or is stopped is the launcher's job.
        excused = {self.cell.victim} if self.cell.fault in ("skip", "stop") else set()
        if len(self._ended.keys() | excused) == self.cell.ranks or now > self._deadline:
            self._finish(endings)

    def _finish(self, endings):
        orphans = False
        for process in self._ranks:
            process.close()
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
                orphans = True
        self._resources.close()
        struck = float(path.read_text()) if (path := self.folder / "struck").exists() else 0.0

        def since(moment):
            return None if moment is None else round(moment - struck, 1)

        timed = [
            Ending(each.code, each.output, since(self._named.get(rank)), since(self._ended.get(rank)))
            for rank, each in enumerate(endings)
        ]
        self.result = Result(timed, self._reports, leftovers(self.folder / "tmp"), orphans)


def _run_jobs(backend, cells, folder):
    for module in (f"fault_{backend}", f"distcore_{backend}.backend"):
        importlib.import_module(module)
    gc.freeze()  # Otherwise each rank spends most of its life collecting the framework as it exits.
    waiting, jobs = list(cells), []
    while waiting or any(job.result is None for job in jobs):
        if waiting and sum(job.starting for job in jobs) < _STARTING_AT_ONCE:
            jobs.append(_Job(backend, waiting.pop(0), folder / str(len(jobs))))
        for job in jobs:
            if job.result is None:
                job.poll()
        time.sleep(0.1)
    return {job.cell: job.result for job in jobs}
