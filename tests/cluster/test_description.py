"""Job specs, roles, tasks and scopes. The worked cases of counts and device tables are in tests/vectors."""

import asyncio
import pickle
import random
import threading

import attrs
import numpy as np
import pytest

from distcore.cluster import Cluster, DeviceName, JobSpec, documents, make_device_string, parse_device_string
from distcore.cluster.cluster import arguments_of
from distcore.errors import ClusterError

SERVED = Cluster(
    worker=JobSpec(name="worker", replicas=3, targets="a:1,b:1,a:2"),
    ps=JobSpec(name="ps", replicas=2),
    evaler=JobSpec(name="evaler"),
)


def random_cluster(rng):
    specs = {}
    for port, job in enumerate(("worker", "ps", "evaler", "decoder", "input"), 1):
        replicas = rng.randint(job in ("worker", "ps"), 3)
        targets = [f"{rng.choice(['a', 'b', '[::1]'])}:{port}{task}" for task in range(replicas)]
        specs[job] = JobSpec(
            name=rng.choice([job, job, "shared", "localhost"]),
            replicas=replicas,
            targets=rng.choice([targets, ()]),
            gpus_per_replica=rng.randint(0, 2),
        )
    mode, job = rng.choice([("async", "trainer"), ("sync", "trainer_client"), ("sync", "executor_tpu")])
    flags = {name: rng.choice([None, True, False]) for name in ("do_eval", "add_summary", "enable_asserts")}
    return Cluster(
        mode=mode, job=job, coordinator="a:9", logdir=rng.choice(["", 'é "x"\n']), **specs, **flags
    )


def test_ranks_are_short_for_synchronous_workers():
    short = Cluster(rank=2, world_size=3, coordinator="a:1")
    assert short == Cluster(
        mode="sync", job="trainer_client", task=2, worker=JobSpec(replicas=3), coordinator="a:1"
    )
    assert (short.is_worker, short.synchronous, short.has_parameter_servers) == (True, True, False)
    assert Cluster(rank=np.int64(0), world_size=np.int32(1)) == Cluster()
    assert attrs.evolve(short, task=1, local_rank=1).rank == 1


def test_every_worker_has_a_rank_and_every_other_task_is_alone():
    seen = [
        (str(task), task.cluster.rank, task.cluster.world_size, task.cluster.local_rank, str(task.address))
        for task in SERVED.tasks()
    ]
    assert seen == [
        ("worker 0", 0, 3, 0, "a:1"),
        ("worker 1", 1, 3, 0, "b:1"),
        ("worker 2", 2, 3, 1, "a:2"),
        ("ps 0", 0, 1, 0, "None"),
        ("ps 1", 0, 1, 0, "None"),
        ("evaler 0", 0, 1, 0, "None"),
    ]
    kinds = [
        (t.cluster.is_worker, t.cluster.is_parameter_server, t.cluster.is_evaluator) for t in SERVED.tasks()
    ]
    assert [kind.index(True) for kind in kinds] == [0, 0, 0, 1, 1, 2]
    assert {str(task.cluster.coordinator) for task in SERVED.tasks()} == {"a:1"}


def test_a_worker_beyond_the_last_is_refused_and_does_not_train_alone():
    with pytest.raises(ClusterError, match=r"task is 2\. .* from 0 to 1"):
        Cluster(rank=0, world_size=2, coordinator="a:1").for_task("worker", 2)


def test_jobs_that_share_a_name_share_processes():
    cluster = Cluster(worker=JobSpec(name="both", replicas=2), ps=JobSpec(name="both", replicas=2))
    assert [str(task) for task in cluster.tasks()] == ["worker 0", "worker 1"]
    assert not cluster.has_parameter_servers
    larger = attrs.evolve(cluster, ps=JobSpec(name="both", replicas=3))
    assert [str(task) for task in larger.tasks()] == ["worker 0", "worker 1", "ps 2"]
    assert [str(task) for task in Cluster().tasks()] == ["worker 0"]


@pytest.mark.parametrize("seed", range(40))
def test_every_task_survives_the_environment(seed):
    cluster = random_cluster(random.Random(seed))
    tasks = cluster.tasks()
    for task in tasks:
        assert Cluster.detect(task.environ) == task.cluster == pickle.loads(pickle.dumps(task.cluster))
        assert task.cluster.for_task(cluster.job, 0) == cluster
    assert len({task.cluster for task in tasks}) == len(tasks)


def test_a_plain_job_hides_the_role_of_the_task_that_starts_it():
    inner = Cluster(rank=1, world_size=2, coordinator="127.0.0.1:7")
    assert Cluster.detect(SERVED.for_task("evaler").to_environ() | inner.to_environ()) == inner


def test_the_repr_shows_what_differs_from_the_defaults():
    assert repr(Cluster()) == "Cluster()"
    assert (
        repr(Cluster(job="controller", add_summary=False)) == "Cluster(job='controller', add_summary=False)"
    )
    assert repr(JobSpec(name="ps", replicas=2)) == "JobSpec(name='/job:ps', replicas=2)"


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"mode": "synch"}, "mode is 'synch'. Did you mean 'sync'"),
        ({"job": "evaluator"}, "job is 'evaluator'. Did you mean 'evaler'"),
        ({"job": ["ps"]}, r"job is \['ps'\]"),
        ({"mode": "sync"}, "Set job to 'trainer_client'"),
        ({"job": "ps", "task": 1}, "task is 1 and ps.replicas is 1"),
        ({"task": True}, "task is True"),
        ({"task": "0"}, "task is '0'"),
        ({"worker": {"replicas": 2}}, "worker is .* Give a JobSpec"),
        ({"ps": None}, "ps is None"),
        ({"do_eval": 1}, "do_eval is 1"),
        ({"add_summary": "no"}, "add_summary is 'no'"),
        ({"coordinator": 29500}, "coordinator is 29500"),
        ({"coordinator": "node"}, "coordinator: 'node' is not an address"),
        ({"present_devices": "/device:CPU:0"}, "Give a list of device strings"),
        ({"rank": 2, "world_size": 2}, "rank is 2 and world_size is 2"),
        ({"rank": 1.0, "world_size": 2}, "rank is 1.0"),
        ({"world_size": 0}, "world_size is 0"),
        ({"world_size": 10**9}, "world_size is 1000000000"),
        ({"world_size": 2}, "needs a coordinator"),
        ({"world_size": 2, "worker": JobSpec(replicas=3)}, "contradicts"),
        ({"local_rank": 1}, "local_rank is 1"),
    ],
)
def test_a_bad_field_is_named(fields, message):
    with pytest.raises(ClusterError, match=message):
        Cluster(**fields)


@pytest.mark.parametrize(
    "fields",
    [
        {"name": "/job:a/task:0"},
        {"replicas": 1.5},
        {"targets": ["a"]},
        {"targets": 7},
        {"gpus_per_replica": 10**6},
        {"additional_worker_names": "/job:a"},
    ],
)
def test_a_bad_field_of_a_job_is_named(fields):
    with pytest.raises(ClusterError, match=f"^{next(iter(fields))}"):
        JobSpec(**fields)


def test_limits():
    huge = Cluster(worker=JobSpec(replicas=1 << 20, gpus_per_replica=8))
    assert huge.total_worker_devices == 8 << 20
    with pytest.raises(ClusterError, match="at most 4096"):
        huge.tasks()
    with pytest.raises(ClusterError, match="number of devices of /job:localhost is 8388608"):
        huge.list_devices(huge.worker)
    with pytest.raises(ClusterError, match="for_task"):
        Cluster(logdir="x" * (128 << 10)).to_environ()


def test_a_cluster_keeps_its_own_copy_of_a_list():
    names = ["/job:b"]
    cluster = Cluster(worker=JobSpec(additional_worker_names=names))
    names.append("/job:c")
    assert cluster.all_worker_names == ("/job:localhost", "/job:b")


def test_a_device_string_keeps_its_index():
    assert parse_device_string(make_device_string("/job:a", 1, 2, "GPU", 13)) == DeviceName(
        "a", 1, 2, "GPU", 13
    )
    assert parse_device_string("/device:GPU:3/device:CPU") == DeviceName(type="CPU")


def test_missing_devices_are_counted_in_the_error():
    cluster = Cluster(worker=JobSpec(gpus_per_replica=4)).with_devices(["/job:localhost/device:GPU:0"])
    with pytest.raises(ClusterError, match=r"described with 4 GPU devices .* but has 1"):
        cluster.worker_device_in_model_split(0)


def test_eager_code_cannot_reach_a_split_of_tpu_cores():
    cluster = Cluster(worker=JobSpec(tpus_per_replica=8, devices_per_split=2), eager=True, split_id=1)
    with pytest.raises(ClusterError, match="Set eager to False"):
        cluster.worker_device_in_model_split(0)


def test_scopes_nest_and_end_with_an_exception():
    assert (Cluster.top(), Cluster.current()) == (None, Cluster())
    with SERVED:
        with pytest.raises(KeyError), Cluster.current().with_eval().with_model_split(2):
            raise KeyError(Cluster.current())
        with SERVED.with_eval() as inner, inner:
            assert Cluster.current().require_sequential_input_order
            assert inner.with_sequential_input_order(False).require_sequential_input_order is False
        assert Cluster.top() is SERVED
    assert Cluster.top() is None


def test_scopes_must_end_in_reverse_order():
    with SERVED, Cluster(), pytest.raises(ClusterError, match="innermost"):
        SERVED.__exit__(None, None, None)


def test_threads_and_asyncio_tasks_have_scopes_of_their_own():
    seen = []

    async def enter(split):
        with Cluster(split_id=split):
            await asyncio.sleep(0)
            return Cluster.current().split_id

    async def interleave():
        return await asyncio.gather(enter(1), enter(2))

    assert asyncio.run(interleave()) == [1, 2]
    thread = threading.Thread(target=lambda: seen.append(SERVED.__enter__()))
    thread.start()
    thread.join()
    assert (seen, Cluster.top()) == ([SERVED], None)


def test_a_subclass_receives_the_metrics_of_every_copy():
    exported = []

    class Monitored(Cluster):
        def export_metrics(self, *args, **kwargs):
            exported.append((self.job, args, kwargs))

    assert Cluster().export_metrics(1, loss=0.5) is None
    with Monitored.detect(SERVED.to_environ()).with_eval().for_task("evaler"):
        Cluster.current().export_metrics(7, loss=0.5)
    assert exported == [("evaler", (7,), {"loss": 0.5})]


def test_every_argument_of_a_cluster_has_a_variable_or_is_in_its_description():
    own_variables = ["local_rank", "local_world_size", "coordinator"]
    assert sorted([*documents.ENCODED, *own_variables]) == sorted(arguments_of(Cluster()))
