import pytest
import torch
import torch.distributed as dist
from launching import DISTCORE, run

import distcore as dc
from distcore.backend import Job
from distcore_torch.cluster import choose_devices


def job(local_rank, devices):
    cluster = dc.Cluster(rank=local_rank, world_size=4, coordinator="127.0.0.1:1")
    return Job(cluster=cluster, devices_per_process=devices, timeout=1, host="127.0.0.1", reduce=None)


@pytest.mark.parametrize(
    ("local_rank", "devices", "gpus", "expected"),
    [
        (3, 2, 0, ["cpu", "cpu"]),
        (3, 1, 1, ["cuda:0"]),
        (3, 2, 2, ["cuda:0", "cuda:1"]),
        (3, 1, 8, ["cuda:3"]),
        (1, 2, 8, ["cuda:2", "cuda:3"]),
    ],
)
def test_each_process_takes_its_own_gpus(local_rank, devices, gpus, expected):
    assert list(map(str, choose_devices(job(local_rank, devices), gpus))) == expected


def test_too_few_gpus():
    with pytest.raises(dc.BackendError, match="needs GPUs 3 to 3 and sees 2"):
        choose_devices(job(3, 1), 2)


def test_the_default_group_lasts_as_long_as_some_runtime():
    for _ in range(2):
        with dc.init("torch") as first, dc.init("torch"):
            first.close()
            assert dist.get_world_size() == 1
        assert not dist.is_initialized()


def test_meshes_work_again_in_a_later_runtime():
    for _ in range(2):
        with dc.init("torch") as rt:
            tensor = rt.shard(torch.ones(2), dc.ShardingSpec(rt.mesh(x=1), ["x"])) * 2
            assert tensor.device_mesh.get_group().size() == 1
            assert tensor.full_tensor().tolist() == [2, 2]


def test_the_programs_own_group_is_kept(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        group = dist.group.WORLD
        with dc.init("torch") as rt:
            assert rt.all_reduce(torch.tensor(2)) == 2
        assert dist.group.WORLD is group
    finally:
        dist.destroy_process_group()


def test_the_rank_that_fails_is_blamed_even_if_it_is_slower_to_exit(tmp_path):
    script = tmp_path / "job.py"
    script.write_text(
        "import atexit, sys, time, distcore as dc\n"
        "with dc.init('torch') as rt:\n"
        "    if rt.rank == 1:\n"
        "        atexit.register(time.sleep, 0.5)\n"
        "        sys.exit(3)\n"
        "    rt.barrier()\n"
    )
    done = run(*DISTCORE, "run", "-n2", script)
    assert (done.code, done.stderr.splitlines()[-1]) == (3, "distcore: rank 1 exited with code 3")
