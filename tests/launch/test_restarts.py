"""Starting a failed job again, on the same processes or on fewer."""

import io
import random
import signal
import sys
from pathlib import Path

import pytest

from distcore.cli import main
from distcore.cluster import Address
from distcore.errors import CommunicationTimeoutError
from distcore.launch import LocalJob, launch
from distcore.launch.outcome import Outcome
from distcore.launch.restarts import HEALTHY_SECONDS, Attempt, follow

GREETING = """
ATTEMPT, SIZE = int(os.environ["DISTCORE_ATTEMPT"]), int(os.environ["DISTCORE_WORLD_SIZE"])
print(ATTEMPT, SIZE)
mark(f"a{ATTEMPT}r{RANK}")
await_marks(*(f"a{ATTEMPT}r{rank}" for rank in range(SIZE)))
"""
UNTIL_RESTARTED = GREETING + "ATTEMPT or time.sleep(200)"


def seen(result):
    """Return the attempt, the world size and the rank of each process that ran."""
    words = map(bytes.split, result.stdout.splitlines())
    return sorted((int(attempt), int(size), int(rank.strip(b"[]"))) for rank, attempt, size in words)


def told(result):
    lines = result.stderr.decode().splitlines()
    return [line.removeprefix("distcore: ") for line in lines if "is meeting the others" not in line]


def test_a_restart_finds_nothing_of_the_last_attempt(jobs):
    script = jobs.script(f"""{GREETING}
import socket
if ATTEMPT == 0 and RANK == 0:
    server = socket.create_server(("127.0.0.1", 0))
    open("port", "w").write(str(server.getsockname()[1]))
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    start_daemon()
    sys.exit(3)
if ATTEMPT and RANK == 0:
    socket.create_server(("127.0.0.1", int(open("port").read())))
    assert not os.path.exists("/proc/" + open("daemon0.pid").read())
open(f"token{{ATTEMPT}}", "w").write(os.environ["DISTCORE_TOKEN"])
""")
    result = jobs.run("-n", "2", "--max-restarts", "5", script)
    assert (result.returncode, seen(result)) == (0, [(0, 2, 0), (0, 2, 1), (1, 2, 0), (1, 2, 1)])
    assert told(result) == ["rank 0 exited with code 3", "restart 1 of 5, on 2 processes"]
    assert Path("token0").read_text() != Path("token1").read_text()


def test_the_last_attempt_gives_the_exit_code(jobs):
    job = LocalJob(["sh", "-c", "exit $((DISTCORE_ATTEMPT + 10))"], 1, max_restarts=2)
    assert launch(job, timeout=60, stderr=io.BytesIO()) == 12


def test_the_timeout_covers_all_attempts(jobs):
    with pytest.raises(CommunicationTimeoutError):
        launch(LocalJob(["false"], 1, max_restarts=1000), timeout=0.5, stderr=io.BytesIO())


@pytest.mark.parametrize("number", [pytest.param(signal.SIGINT, marks=pytest.mark.full), signal.SIGTERM])
def test_a_signal_to_one_node_rules_out_a_restart_on_all(jobs, number):
    launchers = jobs.start_nodes(*[["-n", "1", "--max-restarts", "3", jobs.script(UNTIL_RESTARTED)]] * 2)
    jobs.await_marks("a0r0", "a0r1")
    launchers[1].send_signal(number)
    for rank, result in enumerate(map(jobs.finish, launchers)):
        assert (result.returncode, seen(result)) == (128 + number, [(0, 2, rank)])


def test_a_signal_between_attempts_ends_the_job(jobs):
    launcher = jobs.start("-n", "1", "--max-restarts", "1000", jobs.script("sys.exit(3)"))
    assert launcher.stderr.readline() == b"distcore: rank 0 exited with code 3\n"
    launcher.terminate()
    assert launcher.wait(60) == 143


def test_a_job_that_keeps_failing_gives_up_the_failing_rank_and_its_gpu(jobs, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6")
    script = jobs.script(GREETING + "sys.exit(os.environ['CUDA_VISIBLE_DEVICES'].split(',')[RANK] == '5')")
    result = jobs.run("-n", "3", "--max-restarts", "9", "--min-processes", "1", script)
    assert (result.returncode, sorted({each[:2] for each in seen(result)})) == (0, [(0, 3), (1, 3), (2, 2)])


@pytest.mark.parametrize("bad", [0, pytest.param(1, marks=pytest.mark.full)])
def test_nodes_restart_together_and_leave_out_one_that_keeps_failing(jobs, bad):
    script = jobs.script(GREETING + "sys.exit(int(sys.argv[1]))")
    options = ["-n", "1", "--max-restarts", "2", "--min-processes", "1", script]
    results = jobs.run_nodes(*[[*options, "5" if node == bad else "0"] for node in range(2)])
    good = 1 - bad
    assert (results[good].returncode, seen(results[good])) == (0, [(0, 2, good), (1, 2, good), (2, 1, 0)])
    # Node 0 stays, without processes, since the others are linked through it.
    assert (results[bad].returncode, len(seen(results[bad]))) == (5 * bad, 2)


def test_a_cluster_restarts_on_all_nodes(jobs):
    Path("cluster.toml").write_text("[worker]\nreplicas = 2\n[ps]\nreplicas = 1\n")
    Path("job.py").write_text(
        "import os, sys; attempt = os.environ['DISTCORE_ATTEMPT']; print(attempt); sys.exit(attempt == '0')"
    )
    results = jobs.run_nodes(*[["--cluster", "cluster.toml", "--max-restarts", "1", "job.py"]] * 2)
    assert [result.returncode for result in results] == [0, 0]
    lines = {line for result in results for line in result.stdout.splitlines()}
    assert lines >= {b"[worker 0] 1", b"[worker 1] 1", b"[ps 0] 1"}


def start_and_lose(jobs, nodes, victim, *options):
    arguments, address = ["-n1", "--max-restarts=2", *options, jobs.script(UNTIL_RESTARTED)], Address.free()
    launchers = [jobs.start_node(node, nodes, address, *arguments) for node in range(nodes)]
    jobs.await_marks(*(f"a0r{rank}" for rank in range(nodes)))
    launchers.pop(victim).kill()
    return launchers, lambda: jobs.start_node(victim, nodes, address, *arguments)


def test_a_lost_node_is_left_out_if_the_rest_are_enough(jobs):
    first, last = map(jobs.finish, start_and_lose(jobs, 3, 1, "--min-processes=2")[0])
    assert (first.returncode, last.returncode, seen(last)) == (0, 0, [(0, 3, 2), (1, 2, 1)])
    assert told(last)[0].startswith("on node 1, the launcher was lost")
    assert told(last)[0].endswith("with rank 1")


def test_a_lost_node_that_is_needed_may_come_back(jobs):
    (first,), start_again = start_and_lose(jobs, 2, 1)
    assert any(b"for node 1 to be started again" in line for line in first.stderr)
    again = jobs.finish(start_again())
    assert (first.wait(60), again.returncode, seen(again)) == (0, 0, [(1, 2, 1)])


@pytest.mark.full
def test_a_lost_node_is_not_awaited_for_ever(jobs):
    (first,) = map(jobs.finish, start_and_lose(jobs, 2, 1, "--join-timeout=10")[0])
    assert (first.returncode, told(first)[-1][:36]) == (1, "node 1 did not come back within 10 s")


def test_the_loss_of_node_0_ends_the_job(jobs):
    (other,) = map(jobs.finish, start_and_lose(jobs, 2, 0, "--min-processes=1")[0])
    assert (other.returncode, seen(other)) == (1, [(0, 2, 1)])
    assert told(other)[-1].startswith("on node 0, the launcher was lost")


def test_an_attempt_that_ran_for_long_is_restarted_whole():
    last, failure = Attempt(4, [[0, 1, 2]]), Outcome(1, rank=1, node=0)
    assert follow(last, failure, HEALTHY_SECONDS - 1, {0}, 1) == Attempt(5, [[0, 2]])
    assert follow(last, failure, HEALTHY_SECONDS + 1, {0}, 1) == Attempt(5, [[0, 1, 2]])


@pytest.mark.parametrize("seed", range(20))
def test_a_job_never_grows_nor_falls_below_its_minimum(seed):
    rng = random.Random(seed)
    attempt = Attempt(0, [range(rng.randint(1, 4)) for _ in range(4)])
    minimum = rng.choice([None, rng.randint(1, attempt.size)])
    floor = minimum or attempt.size
    for _ in range(20):
        present = {node for node in range(4) if node == 0 or rng.random() < 0.9}
        failure = Outcome(1, rank=rng.choice([None, rng.randrange(20)]), node=rng.randrange(4))
        left = sum(len(attempt.slots[node]) for node in present)
        after = follow(attempt, failure, 1, present, minimum)
        assert (after is None) == (left < floor)
        if after:
            assert max(floor, left - 1) <= after.size <= left
            assert set(after.nodes) <= present
            attempt = after
    assert attempt.size == floor or attempt.number < 17


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("-n 2 --max-restarts -1", "restarts is -1. Give a whole number from 0"),
        ("-n 2 --min-processes 1", "shrinks only when it restarts"),
        ("-n 2 --max-restarts 1 --min-processes 0", "processes to keep is 0"),
        ("-n 2 --max-restarts 1 --min-processes 3", "the job has only 2"),
        ("--cluster cluster.toml --max-restarts 1 --min-processes 1", "cannot shrink"),
    ],
)
def test_bad_options_are_refused(jobs, capsys, words, message):
    Path("cluster.toml").write_text("[worker]\nreplicas = 2\n")
    assert main(["run", *words.split(), jobs.script("")]) == 2
    assert message in capsys.readouterr().err


def test_a_command_that_cannot_start_is_not_tried_again(jobs):
    with pytest.raises(ValueError, match="Could not start rank 0"):
        launch(LocalJob([f"{sys.executable}-missing"], 1, max_restarts=1000), timeout=60)
