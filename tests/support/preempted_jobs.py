"""Jobs that are signalled as a scheduler does it, or lose a rank while they save or load."""

import contextlib
import os
import signal
import sys

from launching import DISTCORE, Process, children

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
DYING_IN_A_LOAD = """
import os, sys
import numpy as np
import distcore as dc
from distcore.checkpoint.state import places

with dc.init(sys.argv[1], timeout=120) as rt:
    dc.checkpoint.save(rt, sys.argv[2], {"w": np.ones(9 << 20, "f4"), "step": 1})
    if rt.rank == int(sys.argv[3]):
        places.Place.fill = lambda *_: os.kill(os.getpid(), 9)
    like = {"w": np.zeros(9 << 20, "f4"), "step": 0}
    try:
        dc.checkpoint.load(rt, sys.argv[2], like)
    finally:
        print("told", like["w"].all(), like["step"], flush=True)
"""


def family(process):
    """Return a process and all below it."""
    return [process, *(each for child in children(process) for each in family(child))]


def preempt(folder, backend, source, number, ranks=2):
    """`source` defines `batches(rt)`, or `early(rt)` for input that starts before there is a manager."""
    (script := folder / "train.py").write_text(source + TRAINER)
    command = [*DISTCORE, "run", f"-n{ranks}", "--grace=600", script, backend, folder / "run", int(number)]
    with Process(*command) as launcher:
        launcher.wait_until(lambda: launcher.ending().stdout.count("running") == ranks)
        processes = family(launcher.pid)
        assert len(processes) >= 2 + 2 * ranks, "the launcher, its supervisor, the ranks and their workers"
        for process in reversed(processes):
            with contextlib.suppress(ProcessLookupError):
                os.kill(process, number)
        ending = launcher.wait(60)
    assert (ending.code, "Traceback" in ending.stderr) == (128 + number, False), str(ending)
    assert dc.checkpoint.read(folder / "run")["step"] >= 3


def survivor_of(program, folder, backend, victim):
    """Return how the other rank ends. No launcher watches these ranks, so it has to notice by itself."""
    job = {"DISTCORE_WORLD_SIZE": "2", "DISTCORE_COORDINATOR": str(several_free(1)[0])}
    command = [sys.executable, "-c", program, backend, folder, victim]
    with (
        Process(*command, environ=job | {"DISTCORE_RANK": str(victim)}) as dying,
        Process(*command, environ=job | {"DISTCORE_RANK": str(1 - victim)}) as survivor,
    ):
        assert dying.wait(120).code == -signal.SIGKILL, str(dying.ending())
        # Far less than the job's timeout, even on a busy machine.
        survivor.wait_until(lambda: "told" in survivor.ending().stdout, 30)
        return survivor.wait(60)


def lose_a_rank_in_a_load(folder, backend):
    ending = survivor_of(DYING_IN_A_LOAD, folder, backend, 1)
    assert (ending.stdout, "loaded in full" in ending.stderr) == ("told True 1\n", True), str(ending)


def lose_a_rank(folder, backend, victim):
    ending = survivor_of(DYING, folder, backend, victim)
    assert (ending.code, f"Rank {victim} has died" in ending.stderr) == (1, True), str(ending)
    assert dc.checkpoint.read(folder) == {"step": 1}
