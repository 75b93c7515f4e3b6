"""The program of every job in the fault suite: four steps, of which one rank spoils the third."""

import contextlib
import ctypes
import importlib
import json
import os
import signal
import sys
import threading
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import shared_gpus

import distcore as dc

SHORT_TIMEOUT = 20
"""Of the jobs that must run into it. It leaves a crowded machine time to start them."""
LONG_TIMEOUT = 900
STALLS = ("skip", "stop", "absent", "port")

PLANS = {
    "data": None,
    "fsdp": dc.Plan(mesh={"data": -1}, fsdp="data"),
    "tensor": dc.Plan(mesh={"model": -1}, rules={"up": {"out": "model"}, "down": {"in": "model"}}),
}
WIDTH = 256


class Cell(NamedTuple):
    fault: str
    site: str = "collective"
    """A step: a collective, an exchange, local work, a sum of a sharded tensor, or training by a plan."""
    path: str = "shared"
    victim: int = 1
    saves: bool = False
    """Whether the other ranks catch the error, and work for a while before they end."""
    bare: bool = False
    """Whether the program has no `with` block, and leaves the closing to its exit."""

    @property
    def ranks(self):
        return 2 if self.site in PLANS else 3

    @property
    def environ(self):
        return {"DISTCORE_SHARED_MEMORY": str(int(self.path == "shared"))}

    def __str__(self):
        return (
            f"{self.fault}-{self.site}-{self.path}-rank{self.victim}"
            + "-saves" * self.saves
            + "-bare" * self.bare
        )


def make_step(rt, site):
    framework = f"fault_{rt.backend.name}"
    if site in PLANS:
        train = importlib.import_module(framework).training_step(rt, PLANS[site], WIDTH)
        return lambda: train(rt.shard_batch(np.ones((4, WIDTH), np.float32)))
    if site == "sharded":
        spec = dc.ShardingSpec(rt.mesh(x=-1), ["x"])
        tensor = rt.shard(rt.tensor(np.ones(6, np.float32)), spec)
        return lambda: importlib.import_module(framework).total(tensor)
    return {
        "collective": lambda: rt.to_numpy(rt.all_reduce(rt.tensor(np.ones(5, np.float32)))),
        "exchange": lambda: rt.backend.job.exchange(None),
        "local": lambda: time.sleep(4),
    }[site]


def strike(fault):
    """Commit the fault, and return whether to go on with the steps."""
    if fault == "exception":
        raise KeyError("mine")
    if fault in ("kill", "stop"):
        os.kill(os.getpid(), signal.SIGKILL if fault == "kill" else signal.SIGSTOP)
    elif fault == "orphan":  # A data worker outlives its rank.
        if not os.fork():
            time.sleep(LONG_TIMEOUT)
        os.kill(os.getpid(), signal.SIGKILL)
    elif fault == "skip":
        time.sleep(LONG_TIMEOUT)  # instead of the step
    elif fault == "gil":  # For longer than a host may be silent.
        ctypes.PyDLL(None).sleep(25)
    elif fault == "cut":
        assert os.system("PATH=$PATH:/usr/sbin:/sbin ip link set net0 down") == 0
    return fault != "exit"


def wait_like_a_framework(seconds):
    wait = threading.Lock().acquire  # Under another name, the watchdog does not know it for a lock.
    wait()
    wait(timeout=seconds)


def run(backend, cell, folder):
    def note_the_moment():
        Path(folder, "struck").write_text(str(time.monotonic()))

    shared_gpus.take()
    if cell.fault in ("absent", "port") and dc.Cluster.detect().rank == cell.victim:
        note_the_moment()
        if cell.fault == "absent":
            return
    rt = dc.init(backend, timeout=SHORT_TIMEOUT if cell.fault in STALLS else LONG_TIMEOUT)
    with contextlib.nullcontext() if cell.bare else rt:
        print(f"shared memory: {rt.uses_shared_memory}", flush=True)
        step = make_step(rt, cell.site)
        try:
            for number in range(10**9 if cell.fault == "endless" else 4):
                if number == 2 and rt.rank == cell.victim:
                    note_the_moment()
                    if not strike(cell.fault):
                        return
                step()
        except Exception:
            if cell.saves and rt.rank != cell.victim:
                time.sleep(6)
                print("saved", flush=True)
            raise
        if cell.fault == "finish" and rt.rank != cell.victim:
            wait_like_a_framework(8)
            rt.to_numpy(rt.tensor(np.ones(1, np.float32)))
    assert not [
        each for each in threading.enumerate() if each.name in ("distcore-monitor", "distcore-watchdog")
    ]
    print("finished", flush=True)


if __name__ == "__main__":
    run(sys.argv[1], Cell(*json.loads(sys.argv[2])), sys.argv[3])
