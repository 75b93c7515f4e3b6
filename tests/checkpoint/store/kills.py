"""Kills saves at random points and checks what is left: `kills.py DIRECTORY SEED COUNT`.

Ranks are forked from this process, which makes a job cheap, and meet as real ranks do. They save version
after version, until one reaches its chosen system call or the timer ends, and SIGKILL takes it or all.
"""

import collections
import contextlib
import json
import os
import signal
import sys
import threading
from pathlib import Path

import numpy as np

import distcore as dc
from distcore.checkpoint import store
from distcore.checkpoint.ownership import Ownership
from distcore.checkpoint.store import files, names
from distcore.checkpoint.store.steps import Series
from distcore.cluster import Address, Cluster
from distcore.control.store import RankStore as Rendezvous

SHAPE = (600, 1024)
CALLS = ("open", "write", "fsync", "replace", "unlink", "rmdir")
TIMEOUT = 60.0
SURVIVORS_TIMEOUT = 0.3
"""For ranks that wait in the background for one that is dead. It may also end a save that is only slow."""


def arrays_of(version):
    whole = np.arange(np.prod(SHAPE), dtype="i4").reshape(SHAPE) + version
    return {"sharded": whole, "replicated": -whole, "small": whole[0, :5]}


def contents_of(team, version):
    spec = dc.ShardingSpec(dc.Mesh({"x": team.world_size}), ("x",))
    tensors = {}
    for key, array in arrays_of(version).items():
        slices = store.Slices.of(spec if key == "sharded" else spec.replicated(spec.mesh), array.shape)
        tensors[key] = store.TensorToSave(array.shape, "int32", slices, array.__getitem__)
    return store.Contents(tensors, values={"version": version}, per_rank={"own": [team.rank, version]})


def die_at(call, kill):
    """Call `kill` in place of the n-th of the system calls that change files."""
    left, lock = [call], threading.Lock()

    def counted(function):
        def wrapper(*arguments):
            with lock:
                left[0] -= 1
                if not left[0]:
                    kill()
            return function(*arguments)

        return wrapper

    for name in CALLS:
        setattr(os, name, counted(getattr(os, name)))


def run_rank(cluster, trial, directory, report):
    rendezvous = Rendezvous(cluster, TIMEOUT)
    timeout = SURVIVORS_TIMEOUT if trial["background"] and not trial["all"] else TIMEOUT
    team = store.CheckpointGroup(cluster.rank, cluster.world_size, rendezvous.reduce, timeout)
    everyone = rendezvous.exchange(os.getpid())

    def kill():
        for process in sorted(everyone, key=os.getpid().__eq__) if trial["all"] else [os.getpid()]:
            os.kill(process, signal.SIGKILL)

    if team.rank == trial["victim"] and trial["timed"]:
        threading.Timer(trial["point"] * 0.1, kill).start()
    elif team.rank == trial["victim"]:
        die_at(1 + int(trial["point"] * (140 if team.rank == 0 else 40)), kill)
    series = Series(directory)
    with contextlib.suppress(dc.DistcoreError), open(report, "wb", buffering=0) as committed:
        writer = Ownership(series, TIMEOUT)
        if trial["series"] and team.rank == 0:
            writer.claim(trial["first"])
        team.barrier()
        for version in range(trial["first"], sys.maxsize):
            path = series.folder(version).locate() if trial["series"] else directory
            if trial["background"]:
                store.write_async(team, path, contents_of(team, version)).result()
            else:
                store.write(team, path, contents_of(team, version))
            committed.write(b"%d\n" % version)
            team.barrier()
            writer.prune(version, 1)


def run_job(trial, directory):
    """Return the versions whose save returned on some rank, and whether any rank was killed."""
    coordinator, (reading, writing) = Address.free(), os.pipe()
    processes = []
    for rank in range(trial["ranks"]):
        if not (process := os.fork()):
            signal.alarm(int(TIMEOUT))
            run_rank(
                Cluster(rank=rank, world_size=trial["ranks"], coordinator=coordinator),
                trial,
                directory,
                writing,
            )
            os._exit(0)
        processes.append(process)
    os.close(writing)
    codes = [os.waitstatus_to_exitcode(os.waitpid(process, 0)[1]) for process in processes]
    assert set(codes) <= {0, -signal.SIGKILL}, f"a rank hung or crashed: {codes}"
    with open(reading) as lines:
        return list(map(int, lines)), any(codes)


def version_in(path):
    """Return the version that a checkpoint holds, all of which must be of that version."""
    with store.open_checkpoint(path) as reader:
        version = reader.values["version"]
        assert reader.verify() == []
        for key, array in arrays_of(version).items():
            assert np.array_equal(reader.read(key), array)
        for rank in range(reader.world_size):
            assert reader.read_rank("own", rank) == [rank, version]
    return version


def main(root, seed, count):
    rng, tally = np.random.default_rng(seed), collections.Counter()
    single, series = root / "single", Series(root / "series")
    for path in (single, series.folder(0).locate()):
        store.write(store.CheckpointGroup(), path, contents_of(store.CheckpointGroup(), 0))
    latest = {False: 0, True: 0}
    while tally["killed"] < count:
        trial = {name: bool(rng.integers(2)) for name in ("all", "background", "series", "timed")}
        trial |= {
            "ranks": int(rng.integers(2, 4)),
            "point": rng.random(),
            "first": latest[trial["series"]] + 1,
        }
        trial["victim"] = int(rng.integers(trial["ranks"])) if rng.integers(2) else 0
        print(trial, file=sys.stderr)
        returned, killed = run_job(trial, series.path if trial["series"] else single)
        known = max(returned, default=trial["first"] - 1)
        paths = [series.folder(step).locate() for step in series.complete()] if trial["series"] else [single]
        latest[trial["series"]] = found = max(map(version_in, paths))
        assert found in (known, known + 1), f"version {known} was committed, and {found} is there"
        tally.update(killed=killed, all=killed and trial["all"], committed_unannounced=found > known)
        tally.update(saves=found - trial["first"] + 1)

    store.write(store.CheckpointGroup(), single, contents_of(store.CheckpointGroup(), 0))
    writer = Ownership(series, TIMEOUT)
    writer.claim(latest[True])
    writer.prune(latest[True], 1)
    assert series.started() == [latest[True]]
    for folder in (files.open_folder(single), series.folder(latest[True])):
        assert len({names.save_id_of(name) for name in folder.names()}) == 2, folder.names()
    print(json.dumps(tally))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))
