"""Jobs that are signalled as a scheduler does it, or lose a rank while they save."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import distcore as dc
from distcore.cluster.address import several_free

TRAINER = """
import sys, time
import distcore as dc

if __name__ == "__main__":
    with dc.init(sys.argv[1], timeout=60) as rt:
        early = early(rt) if "early" in globals() else None
        with dc.checkpoint.Manager(rt, sys.argv[2], signals=int(sys.argv[3])) as manager:
            for step, batch in enumerate(early or batches(rt), 1):
                manager.maybe_save(step, {"step": step})
                if step == 3:
                    print("running", flush=True)
"""
DYING = """
import os, sys, threading, time
import numpy as np
import distcore as dc
from distcore.checkpoint.store import saving

with dc.init(sys.argv[1], timeout=120) as rt:
    dc.checkpoint.save(rt, sys.argv[2], {"step": 1})
    if rt.rank == int(sys.argv[3]):
        saving._Save.write_files = lambda save: threading.Event().wait()
    pending = dc.checkpoint.save_async(rt, sys.argv[2], {"step": 2, "w": rt.tensor(np.ones(9, "f4"))})
    if rt.rank == int(sys.argv[3]):
        os.kill(os.getpid(), 9)
    try:
        pending.wait()
    finally:
        print("told", flush=True)
"""


def family(process):
    """Return a process and all below it."""
    children = [int(n) for each in Path(f"/proc/{process}/task").glob("*/children") for n in _words(each)]
    return [process, *(each for child in children for each in family(child))]


def preempt(folder, backend, source, number, ranks=2):
    """`source` defines `batches(rt)`, or `early(rt)` for input that starts before there is a manager."""
    (script := folder / "train.py").write_text(source + TRAINER)
    command = [
        sys.executable,
        "-m",
        "distcore",
        "run",
        "-n",
        str(ranks),
        "--grace",
        "600",
        script,
        backend,
        folder / "run",
    ]
    with subprocess.Popen([*command, str(int(number))], stdout=-1, stderr=-1, text=True) as launcher:
        try:
            assert all("running" in launcher.stdout.readline() for _ in range(ranks)), launcher.stderr.read()
            processes = family(launcher.pid)
            assert len(processes) >= 2 + 2 * ranks, (
                "the launcher, its supervisor, the ranks and their workers"
            )
            for process in reversed(processes):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(process, number)
            errors = launcher.communicate(timeout=60)[1]
        finally:
            launcher.kill()
    assert (launcher.returncode, "Traceback" in errors) == (128 + number, False), errors
    assert dc.checkpoint.read(folder / "run")["step"] >= 3


def lose_a_rank(folder, backend, victim):
    """No launcher watches these ranks, so the survivor has to notice by itself."""
    job = {"DISTCORE_WORLD_SIZE": "2", "DISTCORE_COORDINATOR": str(several_free(1)[0])}
    command = [sys.executable, "-c", DYING, backend, folder, str(victim)]
    ranks = [
        subprocess.Popen(command, env=os.environ | job | {"DISTCORE_RANK": rank}, stdout=-1, stderr=-1)
        for rank in "01"
    ]
    try:
        assert ranks[victim].wait(120) == -signal.SIGKILL, ranks[victim].stderr.read()
        start, survivor = time.monotonic(), ranks[1 - victim]
        assert b"told" in survivor.stdout.readline() or b"told" in b"".join(survivor.stdout)
        assert time.monotonic() - start < 30, "far less than the timeout, even on a busy machine"
        last = survivor.communicate(timeout=60)[1].decode()
    finally:
        for rank in ranks:
            rank.kill()
            rank.communicate()
    assert survivor.returncode == 1
    assert f"Rank {victim} has died" in last
    assert dc.checkpoint.read(folder) == {"step": 1}


def _words(file):
    with contextlib.suppress(OSError):
        return file.read_text().split()
    return []
