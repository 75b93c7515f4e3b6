"""The Python API."""

import io
import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from distcore.cluster import Cluster
from distcore.errors import ArgumentError, CommunicationTimeoutError
from distcore.launch import LocalJob, launch


def environments(jobs, **options):
    output = io.BytesIO()
    script = jobs.script("import json; print(json.dumps(dict(os.environ)))")
    assert launch(LocalJob([sys.executable, script], **options), timeout=60, stdout=output) == 0
    return [json.loads(line.partition(b"] ")[2]) for line in sorted(output.getvalue().splitlines())]


def test_every_rank_is_told_its_place_in_the_job(jobs):
    found = environments(jobs, processes=3, backend="jax", devices_per_process=2, environ={"EXTRA": "é"})
    coordinator = Cluster.detect(found[0]).coordinator
    assert coordinator.host == "127.0.0.1"
    for rank, environ in enumerate(found):
        assert Cluster.detect(environ) == Cluster(rank=rank, world_size=3, coordinator=coordinator)
        assert (environ["DISTCORE_BACKEND"], environ["DISTCORE_DEVICES_PER_PROCESS"]) == ("jax", "2")
        assert (environ["EXTRA"], environ["DISTCORE_TOKEN"]) == ("é", found[0]["DISTCORE_TOKEN"])
        ranks = [
            environ[name] for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK")
        ]
        assert ranks == [str(rank), "3", str(rank), "3", "0"]
        assert (environ["MASTER_ADDR"], environ["GLOO_SOCKET_IFNAME"]) == ("127.0.0.1", "lo")
        assert environ["MASTER_PORT"] == found[0]["MASTER_PORT"] != str(coordinator.port)
    (other,) = environments(jobs, processes=1)
    assert other["DISTCORE_TOKEN"] != found[0]["DISTCORE_TOKEN"]
    assert "DISTCORE_BACKEND" not in other


@pytest.mark.parametrize(("servers", "expected"), [(0, [None, "0", "1"]), (1, [None] * 4)])
def test_only_synchronous_workers_get_torchruns_variables(jobs, monkeypatch, servers, expected):
    monkeypatch.setenv("RANK", "7")
    monkeypatch.setenv("TORCHELASTIC_USE_AGENT_STORE", "True")
    Path("cluster.toml").write_text(f"[worker]\nreplicas = 2\n[ps]\nreplicas = {servers}\n[evaler]")
    found = environments(jobs, cluster=Cluster.from_file("cluster.toml"))
    assert [environ.get("RANK") for environ in found] == expected
    assert not any("TORCHELASTIC_USE_AGENT_STORE" in environ for environ in found)


def test_the_caller_is_left_as_it_was(jobs):
    def state():
        handlers = [signal.getsignal(number) for number in signal.valid_signals()]
        return handlers, os.sched_getaffinity(0), dict(os.environ)

    with subprocess.Popen(["sh", "-c", "exit 6"]) as bystander:
        before, descriptors = state(), set(os.listdir("/proc/self/fd"))
        assert launch(LocalJob(["false"], 2), timeout=60, stderr=io.BytesIO()) == 1
        assert state() == before
        assert len(os.listdir("/proc/self/fd")) <= len(descriptors)
        assert bystander.wait(60) == 6


def test_jobs_run_side_by_side_off_the_main_thread(jobs):
    def run(code):
        script = f"touch {code}; until [ -e {7 - code} ]; do sleep 0.05; done; exit {code}"
        return launch(LocalJob(["sh", "-c", script], 1), timeout=60, stderr=io.BytesIO())

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(run, [3, 4])) == [3, 4]


def test_a_timeout_ends_the_job(jobs):
    job = LocalJob([sys.executable, jobs.script("start_daemon(); mark(f'rank{RANK}'); time.sleep(200)")], 2)
    with pytest.raises(CommunicationTimeoutError, match="within 1 s"):
        launch(job, timeout=1, stderr=io.BytesIO())
    assert jobs.states() == {}


def test_a_command_that_cannot_start_is_an_error(jobs):
    with pytest.raises(ArgumentError, match=r"Could not start rank 0.*no-such-program"):
        launch(LocalJob(["./no-such-program"], 2), timeout=60)


@pytest.mark.parametrize(
    "change",
    [{"command": "a b"}, {"command": []}, {"processes": 2.0}, {"processes": True}, {"environ": {"A": 1}}],
)
def test_a_bad_job_is_refused(change):
    with pytest.raises(ArgumentError, match="Give"):
        LocalJob(**{"command": ["true"], "processes": 1} | change)
