"""Sharing out cores and GPUs."""

import ast
import os
import random

import pytest

from distcore.cluster import gpus
from distcore.errors import ArgumentError
from distcore.launch import LocalJob, cores
from distcore.launch.nodes import NodeStore
from distcore.launch.planning import plan_workers
from distcore.launch.restarts import Attempt

REPORT = "print((sorted(os.sched_getaffinity(0)), os.environ['OMP_NUM_THREADS']))"
CPUS = sorted(os.sched_getaffinity(0))[:2]


def reports(jobs, *options):
    confine = ["taskset", "-c", ",".join(map(str, CPUS))]
    result = jobs.run(*options, jobs.script(REPORT), through=confine)
    return [ast.literal_eval(line[4:]) for line in sorted(result.stdout.decode().splitlines())]


def test_each_rank_is_pinned_to_its_share_of_the_launchers_cores(jobs):
    assert reports(jobs, "-n", str(len(CPUS))) == [([cpu], "1") for cpu in CPUS]
    assert reports(jobs, "-n", "1") == [(CPUS, str(len(CPUS)))]


def test_ranks_are_not_pinned_when_told_or_when_cores_are_short(jobs):
    assert reports(jobs, "-n", "2", "--no-pin") == [(CPUS, "1")] * 2
    assert reports(jobs, "-n", "3") == [(CPUS, "1")] * 3


def test_hardware_threads_of_a_core_stay_together(tmp_path, monkeypatch):
    for cpu in range(8):
        folder = tmp_path / f"cpu{cpu}" / "topology"
        folder.mkdir(parents=True)
        (folder / "physical_package_id").write_text(f"{cpu % 2}\n")
        (folder / "thread_siblings_list").write_text(f"{cpu % 4},{cpu % 4 + 4}\n")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)))
    found = cores.available(tmp_path)
    assert cores.share_out(found, 2) == [(0, 4, 2, 6), (1, 5, 3, 7)]
    assert cores.share_out(found, 3) == [(0, 4, 2, 6), (1, 5), (3, 7)]
    assert cores.share_out(found, 5) == [(0, 4), (2, 6), (1, 5), (3,), (7,)]


def test_shares_use_every_cpu_once():
    rng = random.Random(0)
    for _ in range(200):
        count, threads = rng.randint(1, 20), rng.choice([1, 2, 4])
        machine = [tuple(range(core, count * threads, count)) for core in range(count)]
        ranks = rng.randint(1, count * threads)
        shares = cores.share_out(machine, ranks)
        assert len([share for share in shares if share]) == ranks
        assert sorted(cpu for share in shares for cpu in share) == list(range(count * threads))


def test_the_users_thread_counts_win():
    assert cores.thread_limits(4, {})["TF_NUM_INTRAOP_THREADS"] == "4"
    limits = cores.thread_limits(4, {"OMP_NUM_THREADS": "7", "OPENBLAS_NUM_THREADS": "2"})
    assert limits["MKL_NUM_THREADS"] == "7"
    assert not {"OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"} & limits.keys()


@pytest.mark.parametrize(
    ("visible", "count"),
    [("", 0), ("-1", 0), ("2, 0,", 2), ("0,2,-1,1", 2), ("GPU-8932f937,GPU-1c0a,MIG-5e", 3)],
)
def test_gpus_are_counted_from_the_visible_list(visible, count):
    assert gpus.count({"CUDA_VISIBLE_DEVICES": visible}) == count


def test_a_task_that_sees_only_its_own_gpu_takes_it_whatever_its_local_rank():
    assert [list(gpus.own(visible, local_rank=3, wanted=1)) for visible in (0, 1, 8)] == [[], [0], [3]]


def test_gpus_are_counted_by_nvidia_smi(tmp_path):
    assert gpus.count({"PATH": str(tmp_path)}) == 0
    tool = tmp_path / "nvidia-smi"
    tool.write_text(
        "#!/bin/sh\necho 'GPU 0: A100 (UUID: GPU-a)'\necho '  MIG 1g.5gb Device 0: (UUID: MIG-c)'\n"
        "echo 'GPU 1: A100 (UUID: GPU-b)'\n"
    )
    tool.chmod(0o755)
    assert gpus.count({"PATH": str(tmp_path)}) == 2


@pytest.mark.usefixtures("jobs")
def test_a_job_needs_a_gpu_for_each_device_and_sees_them_all():
    def visible(processes, **options):
        job = LocalJob(["true"], processes, environ={"CUDA_VISIBLE_DEVICES": "3,1,0,2"}, **options)
        workers = plan_workers(job, NodeStore(job, 1), Attempt(0, [range(job.processes)]))
        return {worker.environ["CUDA_VISIBLE_DEVICES"] for worker in workers}

    assert visible(2, devices_per_process=2) == {"3,1,0,2"}
    assert visible(5, cpu=True) == {""}
    with pytest.raises(ArgumentError, match=r"needs 6 GPUs.* lists 4\. Use at most -n 2, or pass --cpu"):
        visible(3, devices_per_process=2)


@pytest.mark.usefixtures("jobs")
@pytest.mark.parametrize("cpu", [False, True])
def test_only_a_job_without_gpus_is_pinned(cpu):
    job = LocalJob(["true"], 1, environ={"CUDA_VISIBLE_DEVICES": "0"}, cpu=cpu)
    (worker,) = plan_workers(job, NodeStore(job, 1), Attempt(0, [range(1)]))
    assert set(worker.cpus) == (os.sched_getaffinity(0) if cpu else set())
    assert worker.environ["OMP_NUM_THREADS"] == str(len(os.sched_getaffinity(0)))
