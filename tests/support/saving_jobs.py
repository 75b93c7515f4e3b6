"""Jobs of two processes that save numbered versions, and start in milliseconds because they are forked."""

import json
import os
import signal
import subprocess
import sys
import threading
import traceback
from pathlib import Path

import numpy as np

import distcore as dc
from distcore.checkpoint import store
from distcore.checkpoint.ownership import Ownership
from distcore.checkpoint.store.steps import Series
from distcore.cluster import Address, Cluster
from distcore.control.store import RankStore

REFUSED = 3
"""The exit code of a rank that got one of distcore's errors."""


def array_of(version):
    return np.arange(40_000, dtype="i4").reshape(200, 200) + version


def version_in(path):
    """Return the version of the latest checkpoint, all of which must be of that version."""
    with store.open_checkpoint(path) as reader:
        assert np.array_equal(reader.read("w"), array_of(reader.values["version"]))
        return reader.values["version"]


def save_version(team, path, version, kind, background, ownership=None):
    """Replace the checkpoint at a path or, as a manager with keep=1 does, add a step to a series."""
    array, spec = array_of(version), dc.ShardingSpec(dc.Mesh({"x": team.world_size}), ("x",))
    tensor = store.TensorToSave(array.shape, "int32", store.Slices.of(spec, array.shape), array.__getitem__)
    contents = store.Contents({"w": tensor}, values={"version": version})
    write = (lambda *given: store.write_async(*given).result()) if background else store.write
    if kind == "replace":
        return write(team, path, contents)
    series = Series(path)
    held = ownership or Ownership(series, team.timeout)
    try:
        team.ask_first(lambda: held.reserve(version))
        write(team, series.folder(version).locate(), contents)
        held.prune(version, 1)
    finally:
        if ownership is None:
            held.release()


class Jobs:
    """A process that runs one job at a time."""

    def __enter__(self):
        pipe = subprocess.PIPE
        self._parent = subprocess.Popen(
            [sys.executable, __file__], stdin=pipe, stdout=pipe, text=True, bufsize=1
        )
        self._parent.stdout.readline()
        self._started = threading.Event()
        return self

    def __exit__(self, *exception):
        self._parent.communicate(timeout=70)

    def start(self, path, versions, kind, background, linger=False):
        print(json.dumps([path, versions, kind, background, linger]), file=self._parent.stdin)
        self._processes = json.loads(self._parent.stdout.readline())
        self._started.set()

    def processes(self):
        assert self._started.wait(30)
        return self._processes

    def wait(self):
        """Return the ranks' exit codes. Until then their process numbers stay theirs."""
        self._parent.stdout.readline()
        self._started.clear()
        print(file=self._parent.stdin)
        codes = json.loads(self._parent.stdout.readline())
        assert set(codes) <= {0, REFUSED, -signal.SIGKILL}, f"a rank hung or crashed: {codes}"
        return codes


def _team(cluster):
    ranks = RankStore(cluster, 30)
    other = ranks.exchange(os.getpid())[1 - cluster.rank]

    def check():
        if Path(f"/proc/{other}/stat").read_text().rpartition(") ")[2].startswith("Z"):
            raise dc.CommunicationError("The other rank has ended.")

    return store.CheckpointGroup(cluster.rank, 2, ranks.reduce, 30, check)


def _run_rank(cluster, path, versions, kind, background, linger):
    signal.alarm(60)
    try:
        team = _team(cluster)
        ownership = Ownership(Series(path), team.timeout)
        if kind == "series":
            ownership.found = team.ask_first(Series(path).complete)
        for version in versions:
            save_version(team, path, version, kind, background, ownership)
        if linger:
            signal.pause()
        ownership.release()
        team.barrier()
    except dc.DistcoreError:
        traceback.print_exc(0)
        return REFUSED
    return 0


def _serve():
    import obstore  # noqa: F401  Once for all jobs. It starts its threads only when it is used.

    print(flush=True)
    while line := sys.stdin.readline():
        coordinator, processes = Address.free(), []
        for rank in range(2):
            if not (process := os.fork()):
                os._exit(
                    _run_rank(Cluster(rank=rank, world_size=2, coordinator=coordinator), *json.loads(line))
                )
            processes.append(process)
        print(processes, flush=True)
        for process in processes:
            os.waitid(os.P_PID, process, os.WEXITED | os.WNOWAIT)
        print(flush=True)
        sys.stdin.readline()
        print([os.waitstatus_to_exitcode(os.waitpid(process, 0)[1]) for process in processes], flush=True)


if __name__ == "__main__":
    _serve()
