"""The table of faults, as pytest tests for one backend. Those that CI has no time for need --full."""

import contextlib
import functools
import itertools
import json
import os
import re
import secrets
import signal
import time
from pathlib import Path

import fault_jobs
import fault_program
import pytest
from check_jobs import Job, checks_test, selected
from fault_jobs import blames, leftovers
from fault_program import PLANS, SHORT_TIMEOUT, STALLS, Cell
from launching import Process, distcore_run, environ_of
from network_hosts import network_hosts

from distcore.testing import checks

PATHS = ("shared", "engine")
MISMATCHES = Path(checks.__file__).with_name("mismatches.py")
SLACK = 40
"""Seconds that a crowded machine may add. A job that waited for its timeout would take 900."""

CAUSES = {
    "exception": r"failed at \S+fault_program.py:\d+ with KeyError: 'mine'",
    "exit": "left the job",
    "kill": "has died",
    "orphan": "has died",
    "skip": r"did not arrive in time.*: at \S+fault_program.py:\d+",
    "stop": "did not arrive in time.*: no answer",
    "absent": "did not (join|answer)",
    "port": "(cannot listen|did not answer)",
    "cut": "cannot be reached",
}
_BASIC = ("exception", "exit", "kill", "skip", "stop")


def _crossed(faults, sites, victims=(1,), **more):
    return [Cell(*each, **more) for each in itertools.product(faults, sites, PATHS, victims)]


UNSUPERVISED = [
    *_crossed(_BASIC, ["collective"], [0, 1]),
    *_crossed(["kill", "skip"], PLANS),
    *_crossed(["exception", "exit", "stop"], ["tensor"], [0]),
    *(Cell(fault, "sharded", "engine") for fault in _BASIC),
    *_crossed(["kill"], ["collective", "fsdp"], [0], saves=True),
    *_crossed(["skip"], ["collective", "tensor"], saves=True),
    *(Cell(fault, "exchange", victim=victim) for fault in _BASIC for victim in (0, 1)),
    *(Cell(fault, site, "engine", 0, bare=True) for fault in _BASIC for site in ("collective", "sharded")),
    *_crossed(["orphan", "absent"], ["collective"]),
    *_crossed(["absent", "port"], ["collective"], [0]),
]
HARMLESS = [*_crossed(["gil", "finish"], ["collective", "tensor"], [0]), Cell("kill", "local")]
LAUNCHED = [
    *_crossed(["ctrl-c", "launcher"], ["collective"]),
    *_crossed(["exception", "exit", "stop"], ["tensor"]),
]
ON_HOSTS = [*_crossed(["cut", "kill", "full"], ["collective"], [2]), Cell("cut", "sharded", "engine")]


def check_unsupervised(cell, result):
    """Every rank that is left names the victim, and ends by itself with an error."""
    told, victim = str(result), result.endings[cell.victim]
    wait = SHORT_TIMEOUT * (cell.fault in STALLS)
    for rank, ending in enumerate(result.endings):
        if rank == cell.victim:
            continue
        assert ending.code == 1, told
        assert re.search(f"Rank {cell.victim} {CAUSES[cell.fault]}", ending.output), told
        assert ending.named < wait + SLACK + 6 * cell.saves, told
        assert ending.ended < wait + 2 * SLACK, told
        assert ("saved" in ending.output) == cell.saves, told
        if cell.fault not in ("absent", "port"):
            assert f"shared memory: {cell.path == 'shared'}" in ending.output, told
            opening = "" if cell.bare else r"^distcore\S* "  # The last error is the diagnosis.
            assert re.search(opening + blames(cell.victim), ending.output, re.MULTILINE), told
            culprits = [list(each.culprits) for each in result.reports if each.rank == rank]
            assert culprits == [[cell.victim]], told
    if cell.fault == "skip":
        warning = (
            rf"^Rank \d has waited {SHORT_TIMEOUT // 2} s in .*, for rank {cell.victim}\. .*: at \S+\.py:\d+"
        )
        assert any(re.search(warning, ending.output, re.MULTILINE) for ending in result.endings), told
    if cell.fault == "port":
        assert "Rank 0 cannot listen" in victim.output, told
    causes = [(each.rank, each.message) for each in result.reports if not each.secondary]
    assert causes == [(cell.victim, "KeyError: 'mine'")] * (cell.fault == "exception"), told
    assert (result.files, result.orphans) == ([], cell.fault == "orphan"), told


def check_harmless(cell, result):
    """Ranks that need nothing of the victim run to their end, though they log its death."""
    for rank, ending in enumerate(result.endings):
        if cell.fault != "kill" or rank != cell.victim:
            assert ending.code == 0, str(result)
            assert "finished" in ending.output, str(result)
            named = re.search(
                r"Rank \d (has died|cannot be reached|did not arrive|left the job w)", ending.output
            )
            assert bool(named) == (cell.fault == "kill"), str(result)
    assert (result.files, result.orphans) == ([], False)


@contextlib.contextmanager
def _leaving_nothing(folder, cell):
    """Yield a job's environment, and afterwards look for the processes that have it, and for their files."""
    (folder / "tmp").mkdir()
    mark = secrets.token_hex(8)
    yield {**cell.environ, "TMPDIR": str(folder / "tmp"), "FAULT_SUITE_JOB": mark}
    deadline = time.monotonic() + SLACK
    while (left := _processes_with(mark)) and time.monotonic() < deadline:
        time.sleep(0.2)
    for pid in left:
        os.kill(pid, signal.SIGKILL)
    assert (left, leftovers(folder / "tmp")) == ([], [])


def _processes_with(mark):
    pids = [int(path.name) for path in Path("/proc").glob("[0-9]*")]
    return [pid for pid in pids if f"FAULT_SUITE_JOB={mark}" in environ_of(pid)]


def _program(backend, cell, folder):
    return [fault_program.__file__, backend, json.dumps(cell), str(folder)]


def _since_the_fault(folder):
    return time.monotonic() - float((folder / "struck").read_text())


def check_launched(backend, cell, folder):
    """The launcher ends the job, and its last words name the cause."""
    number = {"ctrl-c": signal.SIGINT, "launcher": signal.SIGKILL}.get(cell.fault)
    program = _program(backend, cell._replace(fault="endless") if number else cell, folder)
    # Ctrl-C is ignored in whatever a shell starts in the background.
    heed_ctrl_c = functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with (
        _leaving_nothing(folder, cell) as environ,
        Process(*distcore_run("-n2", *program), environ=environ, preexec_fn=heed_ctrl_c) as launcher,
    ):
        launcher.wait_until((folder / "struck").exists, pause=0.2)
        if number:
            os.kill(launcher.pid, number)
        ending = launcher.wait(SHORT_TIMEOUT * (cell.fault in STALLS) + 2 * SLACK)
    code, output = ending.code, ending.output
    assert code == {"ctrl-c": 130, "launcher": -signal.SIGKILL}.get(cell.fault, 1), output
    if not number:
        assert re.search(f"Rank {cell.victim} {CAUSES[cell.fault]}", output), output
        assert output.splitlines()[-1].startswith(f"distcore: rank {cell.victim} "), output


def check_on_hosts(backend, cell, folder):
    """The victim has a host to itself."""
    with network_hosts(2) as hosts, _leaving_nothing(folder, cell) as environ:
        if cell.fault == "full":
            hosts.shell(0, "fallocate -l 64M /dev/shm/filler")
        first, last = hosts.distcore_run(
            *_program(backend, cell, folder), processes=[cell.victim, 1], environ=environ, timeout=500
        )
        told = first.stderr[-5000:] + last.stderr[-5000:]
        if cell.fault == "full":
            assert (first.code, last.code, first.stdout.count("finished")) == (0, 0, cell.victim), told
            assert ("could not reserve" in first.stderr) == (cell.path == "shared"), told
            hosts.shell(0, "rm /dev/shm/filler")
        else:
            assert 0 not in (first.code, last.code), told
            assert re.search(f"Rank {cell.victim} {CAUSES[cell.fault]}", first.stderr), told
            assert _since_the_fault(folder) < 30 + 2 * SLACK
        assert [hosts.shell(host, "ls /dev/shm") for host in range(2)] == ["", ""]


def fault_tests(backend, in_ci, tracer=None):
    """Return a test class. `in_ci` has the names of the cells that run without --full."""
    assert set(in_ci) <= set(map(str, [*UNSUPERVISED, *HARMLESS, *LAUNCHED, *ON_HOSTS]))

    def cells(name, table, value=lambda cell: cell):
        cases = [
            pytest.param(value(cell), id=str(cell), marks=[pytest.mark.full] * (str(cell) not in in_ci))
            for cell in table
        ]
        return pytest.mark.parametrize(name, cases)

    def forked(table):
        return cells("forked", table, lambda cell: (backend, cell))

    @functools.cache
    def results(session):
        """Run all the chosen cells that need no launcher, the slow ones first."""
        chosen = [cell for owner, cell in selected(session, "forked") if owner == backend]
        return fault_jobs.run(backend, sorted(chosen, key=lambda cell: cell.fault not in (*STALLS, "gil")))

    class Faults:
        @pytest.mark.timeout(3600)
        @forked(UNSUPERVISED)
        def test_without_a_launcher(self, request, forked, record_property):
            _, cell = forked
            result = results(request.session)[cell]
            record_property("named", [each.named for each in result.endings])
            check_unsupervised(cell, result)

        @forked(HARMLESS)
        def test_local_work_goes_on(self, request, forked):
            _, cell = forked
            check_harmless(cell, results(request.session)[cell])

        @cells("cell", LAUNCHED)
        def test_under_the_launcher(self, cell, tmp_path):
            check_launched(backend, cell, tmp_path)

        @cells("cell", ON_HOSTS)
        def test_on_two_hosts(self, cell, tmp_path):
            check_on_hosts(backend, cell, tmp_path)

        # The conformance jobs run these checks without --full.
        test_mismatches = staticmethod(
            checks_test(*(Job(backend, [], 3, 1, kernel, tracer, [MISMATCHES]) for kernel in (True, False)))
        )

    return Faults
