"""Placement on the NumPy backend's simulated devices, and what needs no framework about roles."""

import numpy as np
import pytest
from placement_checks import CLUSTER, DEVICES, check_placers

import distcore as dc
from distcore.cluster import JobSpec


@pytest.fixture
def rt():
    with dc.init("numpy", cluster=CLUSTER) as rt:
        yield rt


def index_of(array):
    (index,) = array.shards
    return index


def test_placers_put_arrays_on_devices():
    check_placers("numpy", np.array, index_of)


def test_loads_carry_over_from_one_model_to_the_next(rt):
    assert [index_of(rt.place(np.ones(size))) for size in (9, 1, 9, 9, 1)] == [0, 1, 2, 3, 1]


def test_a_variable_that_is_placed_on_the_first_device_stays_there(rt):
    rt.place(np.ones(100))
    assert index_of(rt.place(rt.place(np.ones(1), DEVICES[0]))) == 0


def test_a_model_split_names_real_devices(rt):
    second = rt.cluster.with_model_split(1)
    layers = [rt.place(np.eye(2) * (i + 2), second.worker_device_in_model_split(i)) for i in range(3)]
    assert list(map(index_of, layers)) == [2, 3, 2]
    moved = rt.to_device({"x": np.ones(2) @ layers[0], "name": "text"}, "/device:CPU:3")
    assert (index_of(moved["x"]), moved["name"]) == (3, "text")
    np.testing.assert_array_equal(moved["x"] @ layers[1], [6, 6])


@pytest.mark.parametrize(
    ("device", "words"),
    [
        ("/device:CPU:4", "There is no device .* This process has .*CPU:0 to .*CPU:3"),
        ("/device:GPU:0", "There is no device"),
        ("/job:ps/task:0/device:CPU:0", "belongs to another process"),
        ("/job:localhost/task:1/device:CPU:0", "belongs to another process"),
        ("cuda:1", "not a device string"),
        ("", "not a device string"),
        (3, "not a device string"),
    ],
)
def test_a_device_that_is_not_there_is_refused(rt, device, words):
    with pytest.raises(dc.ClusterError, match=words):
        rt.place(np.ones(2), device)


def test_bad_arguments_are_refused(rt):
    for call, words in [
        (lambda: rt.place(np.ones(2), DEVICES[0], strategy="least_loaded"), "not both"),
        (lambda: rt.place(np.ones(2), strategy="least_load"), "Did you mean 'least_loaded'"),
        (lambda: rt.place(np.ones(2), strategy=[]), "name of one"),
        (lambda: rt.place({"a": "text"}), "has no variables"),
        (lambda: rt.locate(rt.shard(np.ones(4), dc.ShardingSpec(rt.mesh(x=4), ("x",)))), "several devices"),
        (lambda: rt.distribute(rt.place({"w": np.ones(2)}, DEVICES[1])), "rt.place has put w on"),
        (lambda: rt.steps(-1), "stop is -1"),
        (lambda: rt.steps(3, start=1.5), "start is 1.5"),
        (rt.serve, "role is 'trainer'"),
    ]:
        with pytest.raises(dc.ArgumentError, match=words):
            call()


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        ({"cpus_per_replica": 4}, "4 CPU devices .* has 2"),
        ({"gpus_per_replica": 1}, "1 GPU devices .* has 0"),
    ],
)
def test_a_task_needs_the_devices_of_its_spec(spec, words):
    with pytest.raises(dc.ClusterError, match=words):
        dc.init("numpy", cluster=dc.Cluster(worker=JobSpec(**spec)), devices_per_process=2)


def test_a_table_of_servers_inside_the_process_is_checked_when_it_is_used():
    rt = dc.init("numpy", cluster=dc.Cluster(ps=JobSpec(cpus_per_replica=3)), devices_per_process=2)
    with rt, pytest.raises(dc.ClusterError, match=r"There is no device .*CPU:2"):
        rt.place([np.ones(1), np.ones(1), np.ones(1)])


def test_an_evaluator_is_alone_and_keeps_its_variables():
    specs = {"worker": JobSpec(name="worker", replicas=3), "evaler": JobSpec(name="evaler", replicas=2)}
    with dc.init("numpy", cluster=dc.Cluster(mode="sync", job="evaler", task=1, **specs)) as rt:
        assert (rt.rank, rt.world_size, rt.cluster.task) == (0, 1, 1)
        assert rt.locate(rt.place({"w": np.ones(2)})) == {"w": "/job:evaler/replica:1/task:0/device:CPU:0"}


def test_without_servers_a_worker_gets_every_step(rt):
    assert list(rt.steps(5, start=2)) == [2, 3, 4]


def test_a_backend_without_an_engine_points_to_sync_mode():
    with pytest.raises(dc.UnsupportedError, match='mode = "sync"'):
        dc.init("numpy", cluster=dc.Cluster(ps=JobSpec(name="ps")))
