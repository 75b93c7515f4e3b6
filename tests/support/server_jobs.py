"""What parameter servers do alike on every framework that has them.

A `kit` is the framework's module of jobs. It has `BACKEND`, and these functions:

- `build(seed)`: a model with batch normalization, and its Adam optimizer
- `stepper(model, optimizer)`: a function that trains on one batch and returns the loss
- `weights(model)`: the arrays of its variables, in order
- `counter(rt)`: a distributed vector, and a function that has SGD subtract 1 from it
"""

import json
import os
import signal
import time

import forked_jobs
import numpy as np
import pytest
from forked_jobs import on
from placement_checks import plugin_installed

import distcore as dc

SERVERS = [f"/job:ps/replica:0/task:{task}/device:CPU:0" for task in range(2)]
TOLERANCE = {"rtol": 2e-4, "atol": 2e-5}


def batch(step):
    inputs = np.random.default_rng(step).normal(size=(16, 4)).astype(np.float32)
    return inputs, np.tanh(inputs[:, :2] - inputs[:, 2:])


def least_loaded(arrays):
    loads, homes = [0, 0], []
    for array in arrays:
        homes.append(int(loads[1] < loads[0]))
        loads[homes[-1]] += array.nbytes
    return [SERVERS[home] for home in homes]


def assert_same(ours, theirs):
    for our, their in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(our, their, **TOLERANCE)


def on_one_device(kit, steps):
    model, optimizer = kit.build(seed=0)
    train = kit.stepper(model, optimizer)
    for step in range(steps):
        train(*batch(step))
    return kit.weights(model)


def take_turns(rt, train, start, stop):
    """With one step at a time, the workers alternating, nothing is stale and one device is the oracle."""
    for step in range(start, stop):
        if step % rt.cluster.world_size == rt.cluster.rank:
            train(*batch(step))
        assert list(rt.steps(0)) == []


def training(kit, folder, more):
    with dc.init(kit.BACKEND, timeout=120) as rt:
        if rt.cluster.is_parameter_server:
            with pytest.raises(dc.ClusterError, match=r"rt\.serve"):
                rt.steps(1)
            return rt.serve()
        worker = rt.cluster.rank
        assert (rt.rank, rt.world_size, rt.cluster.world_size) == (0, 1, 2)
        with pytest.raises(dc.ClusterError, match="'trainer'"):
            rt.serve()

        model, optimizer = kit.build(seed=worker)
        with pytest.raises(dc.UnsupportedError, match="sync mode"):
            rt.distribute(model, dc.Plan(fsdp="data"))
        model, optimizer = rt.distribute(model, optimizer=optimizer)
        assert_same(kit.weights(model), on_one_device(kit, 0))
        assert list(rt.locate(model).values()) == least_loaded(kit.weights(model))
        with pytest.raises(dc.ArgumentError, match=r"before rt\.distribute"):
            rt.place(model, SERVERS[0])

        train = kit.stepper(model, optimizer)
        assert list(rt.steps(0)) == []
        take_turns(rt, train, 0, 6)
        assert_same(kit.weights(model), on_one_device(kit, 6))
        if worker == 0:
            dc.checkpoint.save(rt, folder / "six", {"model": model, "optimizer": optimizer})

        _check_nobody_waits(rt, train, folder)
        _check_no_update_is_lost(kit, rt)
        _check_input_is_shared_out(rt)
        _check_a_plugin_chooses_servers(kit, rt)
        more(rt, model, optimizer)
        assert list(rt.steps(0)) == []
        last = kit.weights(model)
    assert_same(kit.weights(model), last)
    assert np.isfinite(kit.stepper(model, optimizer)(*batch(0)))  # It is an ordinary model again.
    return None


def _check_nobody_waits(rt, train, folder):
    mine = []
    for step in rt.steps(30, start=10 if rt.cluster.rank == 0 else 0):
        if rt.cluster.rank == 1 and not mine:
            (folder / "stalled").touch()
            forked_jobs.wait_for(folder / "ahead")
        forked_jobs.wait_for(folder / "stalled")
        train(*batch(step))
        mine.append(step)
        if len(mine) == 19:
            (folder / "ahead").touch()
    assert len(mine) == (19, 1)[rt.cluster.rank]
    np.save(folder / f"steps {rt.cluster.rank}", mine)
    list(rt.steps(0))
    assert sorted(np.concatenate([np.load(folder / f"steps {i}.npy") for i in range(2)])) == [*range(10, 30)]


def _check_no_update_is_lost(kit, rt):
    vector, subtract = kit.counter(rt)
    assert set(rt.locate(vector).values()) == {SERVERS[1]}
    for _ in rt.steps(100):
        subtract()
    np.testing.assert_array_equal(rt.to_numpy(vector), -100)


def _check_input_is_shared_out(rt):
    worker = rt.cluster.rank
    assert rt.infeed == (worker, 2)
    assert rt.to_numpy(rt.shard_batch(np.arange(4))).tolist() == [[0, 1], [2, 3]][worker]
    rows, mask = next(iter(rt.shard_batches([np.arange(1, 4)], remainder="pad")))
    assert rt.to_numpy(mask).tolist() == [[1, 1], [1, 0]][worker]
    assert rt.to_numpy(rows)[0] == 1 + 2 * worker
    own = rt.shard_batches(lambda infeed: [np.full(3, dc.current_infeed()[0])] * (1 + infeed[0]))
    assert [rt.to_numpy(each).tolist() for each in own] == [[worker] * 3] * (1 + worker)


def _check_a_plugin_chooses_servers(kit, rt):
    with plugin_installed():
        model = rt.distribute(rt.place(kit.build(seed=0)[0], strategy="by_letter"))
    found = rt.locate(model)
    assert found == {path: SERVERS[ord(path[0]) % 2] for path in found}
    assert set(found.values()) == set(SERVERS)


@on(servers=1)
def job_resuming(kit, folder):
    """Adam's next steps are right only if its state has come back too, onto other servers than before."""
    with dc.init(kit.BACKEND, timeout=120) as rt:
        if rt.cluster.is_parameter_server:
            return  # Leaving the block serves as well.
        model, optimizer = kit.build(seed=7)
        model, optimizer = rt.distribute(model, optimizer=optimizer)
        if rt.cluster.rank == 0:
            dc.checkpoint.load(rt, folder / "six", like={"model": model, "optimizer": optimizer})
        list(rt.steps(0))
        take_turns(rt, kit.stepper(model, optimizer), 6, 9)
        assert_same(kit.weights(model), on_one_device(kit, 9))


@on(servers=1, workers=3)
def job_under_tf_config_and_never_closed(kit, folder):
    described = dc.Cluster.detect()
    chief, *others = described.worker.targets
    kind, index = ("ps", 0) if described.is_parameter_server else ("worker", described.task - 1)
    task = {"type": "chief", "index": 0} if index < 0 else {"type": kind, "index": index}
    for name in described.to_environ():
        del os.environ[name]
    jobs = {"chief": [chief], "worker": others, "ps": described.ps.targets}
    os.environ["TF_CONFIG"] = json.dumps({"cluster": jobs, "task": task})
    rt = dc.init(kit.BACKEND, timeout=120)
    if rt.cluster.is_worker:
        model, optimizer = kit.build(seed=rt.cluster.rank)
        take_turns(rt, kit.stepper(*rt.distribute(model, optimizer=optimizer)), 0, 3)
        assert_same(kit.weights(model), on_one_device(kit, 3))


def failing(kit, folder, victim, fault, timeout=60):
    """Train without end, and without asking distcore for steps, until one task meets its fault."""
    started = folder / f"started {victim} {fault.__name__}"
    with dc.init(kit.BACKEND, timeout=timeout) as rt:
        is_victim = f"{'worker' if rt.cluster.is_worker else 'ps'} {rt.cluster.task}" == victim
        if rt.cluster.is_parameter_server:
            if is_victim:
                forked_jobs.wait_for(started)
                fault()
            return rt.serve()
        _, subtract = kit.counter(rt)
        list(rt.steps(0))
        while True:
            subtract()
            started.touch()
            if is_victim:
                fault()
            time.sleep(0.01)


def killed():
    os.kill(os.getpid(), signal.SIGKILL)


def frozen():
    os.kill(os.getpid(), signal.SIGSTOP)


def raising():
    raise KeyError("the program's own")


def job_killed_server(kit, folder):
    failing(kit, folder, "ps 1", killed)


def job_killed_first_server(kit, folder):
    failing(kit, folder, "ps 0", killed)


def job_killed_worker(kit, folder):
    failing(kit, folder, "worker 1", killed)


def job_raising_worker(kit, folder):
    failing(kit, folder, "worker 0", raising)


def job_frozen_server(kit, folder):
    failing(kit, folder, "ps 1", frozen, timeout=15)


@on(servers=1, workers=1, ps={"gpus_per_replica": 1})
def job_missing_gpu(kit, folder):
    dc.init(kit.BACKEND, devices_per_process=1)


def job_mismatched(kit, folder):
    with dc.init(kit.BACKEND, timeout=60) as rt:
        if rt.cluster.is_worker:
            model, optimizer = kit.build(seed=0)
            rt.distribute(rt.place(model, SERVERS[rt.cluster.rank]), optimizer=optimizer)


def require_failure(endings, victim, words):
    """Every other task ends by itself, with an error that says why."""
    for task, ending in endings.items():
        if task != victim:
            assert (ending.code, words in ending.output) == (1, True), f"{task}: {ending}"


FAILURES = {
    "killed_server": ("ps 1", "Server 1 has left the job"),
    "killed_first_server": ("ps 0", "Server 0 has left the job"),
    "killed_worker": ("worker 1", "Worker 1 has left the job"),
    "raising_worker": ("worker 0", "Worker 0 failed with KeyError"),
    "frozen_server": ("ps 1", "Server 1 did not answer within"),
    "missing_gpu": (None, "/job:ps is described with 1 GPU devices in each task, but task 0 has 0"),
    "mismatched": (None, "ArgumentError"),
}


def jobs_test(path, quick):
    """Return a test with a case for each job in a file. Those that are not `quick` wait for --full."""
    names = forked_jobs.job_names(path) + forked_jobs.job_names(__file__)

    @pytest.mark.parametrize(
        "name", [pytest.param(name, marks=[pytest.mark.full] * (name not in quick)) for name in names]
    )
    def test(name):
        together = [each for each in names if (each in quick) == (name in quick)]
        endings = forked_jobs.run(str(path), *together)[name]
        if name in FAILURES:
            require_failure(endings, *FAILURES[name])
        else:
            forked_jobs.require_success(endings)

    return test
