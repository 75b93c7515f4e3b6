"""Several launchers that run one job. Here they share loopback; test_hosts.py gives each a network."""

import json
import signal
from pathlib import Path

import pytest

from distcore.cli import main
from distcore.cluster import Address, Cluster

FOR_EVER = "start_daemon(); mark(f'rank{RANK}'); time.sleep(200)"


def last_line(result):
    return result.stderr.decode().splitlines()[-1]


def test_nodes_start_in_any_order_with_any_number_of_processes(jobs):
    script, address = jobs.script("import json; print(json.dumps(dict(os.environ)))"), Address.free("::1")
    launchers = {}
    for node, processes in [(2, 2), (0, 1), (1, 3)]:
        launchers[node] = jobs.start_node(node, 3, address, "-n", str(processes), script)
        assert b"is meeting the others" in launchers[node].stderr.readline()
    results = [jobs.finish(launchers[node]) for node in range(3)]
    assert [result.returncode for result in results] == [0] * 3
    lines = [line for result in results for line in sorted(result.stdout.splitlines())]
    assert [line[:4] for line in lines] == [b"[%d] " % rank for rank in range(6)]
    environs = [json.loads(line[4:]) for line in lines]
    found = list(map(Cluster.detect, environs))
    assert [(c.rank, c.world_size, c.local_rank, c.local_world_size) for c in found] == [
        (rank, 6, *local) for rank, local in enumerate([(0, 1), (0, 3), (1, 3), (2, 3), (0, 2), (1, 2)])
    ]
    assert {cluster.coordinator for cluster in found} == {Address("::1", found[0].coordinator.port)}
    assert len({environ["DISTCORE_TOKEN"] for environ in environs}) == 1


@pytest.mark.parametrize("culprit", [0, 2])
def test_a_failure_on_one_node_ends_all_with_its_code(jobs, culprit):
    script = jobs.script(
        f"if RANK == {culprit}: await_marks('rank1'); sys.exit(7)\n"
        f"signal.signal(signal.SIGTERM, lambda *_: os._exit(9)); {FOR_EVER}"
    )
    for node, result in enumerate(jobs.run_nodes(*[["-n", "1", script]] * 3)):
        where = "" if node == culprit else f"on node {culprit}, "
        assert (result.returncode, last_line(result)) == (
            7,
            f"distcore: {where}rank {culprit} exited with code 7",
        )
    assert jobs.states() == {}


def test_a_node_that_has_finished_still_learns_of_a_failure(jobs):
    script = jobs.script("mark(f'rank{RANK}'); RANK and (await_marks('rank0'), time.sleep(1), sys.exit(4))")
    assert [result.returncode for result in jobs.run_nodes(*[["-n", "1", script]] * 2)] == [4, 4]


@pytest.mark.parametrize(
    ("victim", "number", "code", "reason"),
    [
        (1, signal.SIGINT, 130, "on node 1, the job was stopped by SIGINT"),
        (1, signal.SIGKILL, 1, "on node 1, the launcher was lost"),
        (0, signal.SIGKILL, 1, "on node 0, the launcher was lost"),
    ],
)
def test_losing_a_launcher_ends_the_others(jobs, victim, number, code, reason):
    launchers = jobs.start_nodes(*[["-n", "1", jobs.script(FOR_EVER)]] * 3)
    jobs.await_marks("rank0", "rank1", "rank2")
    launchers.pop(victim).send_signal(number)
    for result in map(jobs.finish, launchers):
        assert (result.returncode, reason in last_line(result)) == (code, True)
    jobs.until(lambda: not jobs.states())


@pytest.mark.parametrize(
    ("others", "message"),
    [
        ([(1, 3), (1, 3)], "Two processes claim to be node 1"),
        ([(1, 2)], "Node 1 expects 2 nodes and node 0 expects 3"),
    ],
)
def test_nodes_that_contradict_each_other_are_refused(jobs, others, message):
    script, address = jobs.script("print('started')"), Address.free()
    for launcher in [jobs.start_node(*node, address, "-n", "1", script) for node in [(0, 3), *others]]:
        result = jobs.finish(launcher)
        assert (result.returncode, result.stdout, message in last_line(result)) == (1, b"", True)


def test_nodes_must_agree_on_their_settings(jobs):
    script = jobs.script("")
    for result in jobs.run_nodes(["-n", "1", script], ["-n", "1", "--devices-per-process", "2", script]):
        assert (result.returncode, "devices per process is" in last_line(result)) == (2, True)


def test_a_node_that_cannot_start_tells_the_others_why(jobs, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    script = jobs.script(FOR_EVER)
    for result in jobs.run_nodes(["-n", "1", script], ["-n", "2", script]):
        assert (result.returncode, "needs 2 GPUs" in last_line(result)) == (2, True)


def test_a_node_started_twice_does_not_disturb_a_running_job(jobs):
    arguments, address = ["-n", "1", jobs.script("mark(f'rank{RANK}'); await_marks('go')")], Address.free()
    launchers = [jobs.start_node(node, 2, address, *arguments) for node in range(2)]
    jobs.await_marks("rank0", "rank1")
    for node, message in [(0, "only one process is node 0"), (1, "claim to be node 1")]:
        assert message in last_line(jobs.finish(jobs.start_node(node, 2, address, *arguments)))
    Path("go.pid").touch()
    assert [jobs.finish(launcher).returncode for launcher in launchers] == [0, 0]


@pytest.mark.parametrize(
    ("words", "code", "message"),
    [
        ("--nodes 2 --coordinator {}", 2, "--node-rank 0 to 1"),
        ("--nodes 2 --node-rank 2 --coordinator {}", 2, "its own rank from 0 to 1"),
        ("--nodes 2 --node-rank 0", 2, "needs a coordinator"),
        ("--nodes 0", 2, "number of nodes is 0"),
        ("--nodes 2 --node-rank 0 --coordinator ::1:80", 2, "[HOST]:PORT"),
        ("--nodes 2 --node-rank 0 --coordinator a,b:80", 2, "'a,b' is not a host name"),
        ("--nodes 2 --node-rank 0 --coordinator 0.0.0.0:29500", 2, "every address"),
        ("--nodes 2 --node-rank 0 --coordinator 203.0.113.9:29500", 2, "DISTCORE_TOKEN is not set"),
        ("--nodes 2 --node-rank 0 --coordinator {} --interface l0", 2, "Use one of: lo"),
        ("--nodes 2 --node-rank 0 --coordinator {} --join-timeout nan", 2, "join timeout is nan"),
        ("--nodes 3 --node-rank 0 --coordinator {} --join-timeout 0.1", 1, "Node 1, 2 did not join"),
    ],
)
def test_a_node_that_cannot_join_says_why(jobs, capsys, words, code, message):
    assert main(["run", "-n", "1", *words.format(Address.free()).split(), jobs.script("")]) == code
    assert message in capsys.readouterr().err
