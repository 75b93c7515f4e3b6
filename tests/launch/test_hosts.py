"""Jobs without a framework on hosts made of namespaces, and under mpiexec."""

import json
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from launcher_runs import on_this_host
from network_hosts import PORT, address_of, network_hosts

JOB = Path(__file__).with_name("island_job.py")


@pytest.fixture
def hosts(jobs):
    with network_hosts(2) as made:
        yield made


def report(endings, code=0):
    assert [ending.code for ending in endings] == [code] * len(endings), endings
    found = json.loads(endings[0].stdout.removeprefix("[0] "))
    assert all(hosts == found["hosts"][0] for hosts in found["hosts"])
    return found | {"hosts": found["hosts"][0]}


def name_node_0(hosts, *addresses):
    """Give each host its own idea of what the name ``first`` means."""
    for host, address in enumerate(addresses):
        Path(f"hosts{host}").write_text(f"{address} first\n")
        hosts.shell(host, f"mount --bind hosts{host} /etc/hosts")


def test_ranks_share_memory_within_a_host_though_all_have_one_name(hosts):
    assert hosts.shell(0, "uname -n") == hosts.shell(1, "uname -n")
    assert report(hosts.distcore_run(JOB, processes=[2, 3])) == {
        "hosts": [0, 0, 1, 1, 1],
        "address": [address_of(0)] * 2 + [address_of(1)] * 3,
        "sum": [11, 11, 11100, 11100, 11100],
        "spans": [False] * 5,
        "reason": [None] * 5,
    }
    assert hosts.listeners <= {address_of(0)}


def test_hosts_are_told_apart_when_one_has_no_room_and_all_fall_back(hosts):
    hosts.shell(1, "mount -o remount,size=1m /dev/shm")
    found = report(hosts.distcore_run(JOB, processes=2, version=6))
    assert (found["hosts"], found["sum"]) == ([0, 0, 1, 1], [None] * 4)
    (reason,) = set(found["reason"])
    assert reason.startswith("on rank 2, distcore could not reserve 12 MiB")


def test_hosts_are_told_apart_with_shared_memory_switched_off(hosts):
    found = report(hosts.distcore_run(JOB, processes=[1, 2], environ={"DISTCORE_SHARED_MEMORY": "0"}))
    assert (found["hosts"], found["sum"]) == ([0, 1, 1], [None] * 3)


def test_hosts_whose_ranks_alternate(hosts):
    def ranks(*numbers):
        python = shlex.join([sys.executable, str(JOB)])
        return ["sh", "-c", "".join(f"DISTCORE_RANK={number} {python} & " for number in numbers) + "wait"]

    environ = {"DISTCORE_WORLD_SIZE": "4", "DISTCORE_COORDINATOR": f"{address_of(0)}:{PORT}"}
    found = report(hosts.run([ranks(0, 2), ranks(1, 3)], environ=environ))
    assert (found["hosts"], found["sum"]) == ([0, 1, 0, 1], [101, 1010, 101, 1010])


def test_a_small_dev_shm_carries_large_tensors_and_is_empty_after_sigkill(hosts):
    found = report(hosts.distcore_run(JOB, "--large", "--die", processes=[2, 1]), code=137)
    assert found["sum"] == [11, 11, 100]
    assert hosts.shell(0, "ls -A /dev/shm; df --output=used,size /dev/shm").split()[2:] == ["0", "65536"]


@pytest.mark.parametrize("version", [4, 6])
def test_the_chosen_interface_serves_in_the_coordinators_ip_version(hosts, version):
    found = report(hosts.distcore_run("--interface=net1", JOB, processes=1, version=version))
    assert found["address"] == [address_of(host, 1, version) for host in range(2)]


def test_nccl_is_kept_to_loopback_or_a_chosen_interface(hosts):
    program = (
        "import os, sys; from distcore.cluster.interfaces import direct_nccl; direct_nccl(sys.argv[1]); "
        "print(*map(os.environ.get, ['NCCL_SOCKET_IFNAME', 'NCCL_SOCKET_FAMILY']))"
    )
    for address, interface, expected in [
        ("127.0.0.1", "", "=lo AF_INET"),
        (address_of(0, 1, 6), "net1", "=net1 AF_INET6"),
        (address_of(0), "", "None None"),
    ]:
        (ending,) = hosts.run(
            [[sys.executable, "-c", program, address]], environ={"DISTCORE_INTERFACE": interface}
        )
        assert ending.stdout.strip() == expected


def test_a_name_that_means_loopback_on_node_0_needs_an_interface(hosts):
    name_node_0(hosts, "127.0.1.1", address_of(0))
    options = {"processes": 1, "coordinator": f"first:{PORT}"}
    first, second = hosts.distcore_run("--join-timeout=1", JOB, **options)
    assert (first.code, second.code) == (1, 1)
    assert "first means 127.0.1.1, which other hosts cannot reach" in first.stderr
    found = report(hosts.distcore_run("--interface=net0", JOB, **options))
    assert found["address"] == [address_of(0), address_of(1)]


@pytest.mark.parametrize(("token", "state"), [("", "is not set"), ("hunter2", "has only 7 characters")])
def test_beyond_loopback_a_token_is_required(hosts, token, state):
    for ending in hosts.distcore_run(JOB, processes=1, environ={"DISTCORE_TOKEN": token}):
        assert (ending.code, f"DISTCORE_TOKEN {state}" in ending.stderr) == (2, True)
    assert hosts.listeners == set()


def test_a_cluster_runs_each_task_on_the_host_of_its_target(hosts, jobs):
    Path("cluster.toml").write_text(f'[worker]\nreplicas = 2\n[ps]\ntargets = ["{address_of(1)}:2222"]')
    script = jobs.script(
        "import distcore as dc; print(*(a.host for a in dc.Cluster.detect().worker.addresses))"
    )
    both = f"{address_of(0)} {address_of(1)}"
    assert [sorted(e.stdout.splitlines()) for e in hosts.distcore_run("--cluster=cluster.toml", script)] == [
        [f"[worker 0] {both}"],
        [f"[ps 0] {both}", f"[worker 1] {both}"],
    ]


@pytest.mark.full
def test_a_host_that_falls_silent_ends_the_job(hosts, jobs):
    script = jobs.script("os.system('ip link set net0 down') if RANK else time.sleep(600)")
    for node, ending in enumerate(hosts.distcore_run(script, processes=1, timeout=300)):
        assert (ending.code, f"on node {1 - node}, the launcher was lost" in ending.stderr) == (1, True)


@pytest.mark.full
def test_a_host_that_falls_silent_is_left_out_of_the_restart(hosts, jobs):
    script = jobs.script("""
        if os.environ["DISTCORE_ATTEMPT"] == "0":
            os.system("ip link set net0 down") if RANK else time.sleep(600)
        print(os.environ["DISTCORE_WORLD_SIZE"])
    """)
    options = ["--max-restarts=1", "--min-processes=1", "--trace=out.json"]
    first, second = hosts.distcore_run(*options, script, processes=1, timeout=300)
    assert (first.code, first.stdout, second.code) == (0, "[0] 1\n", 1)


def test_two_jobs_under_mpiexec_meet_apart_without_a_coordinator(jobs):
    options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE}
    jobs.started += [subprocess.Popen([*on_this_host("mpiexec", size), JOB], **options) for size in (2, 3)]
    found = [json.loads(jobs.finish(process).stdout) for process in jobs.started]
    assert [each["sum"] for each in found] == [[11] * 2, [111] * 3]
    assert found[0]["address"] == ["127.0.0.1"] * 2
