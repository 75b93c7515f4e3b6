"""The shared-memory kernel between real processes."""

import contextlib
import json
import signal
import sys
from pathlib import Path

import pytest
from launching import Process

from distcore.comm.shm import probe

MIB = 1 << 20


@pytest.fixture(autouse=True)
def switched_on(monkeypatch):
    monkeypatch.delenv("DISTCORE_SHARED_MEMORY", raising=False)


@pytest.fixture
def launch(tmp_path):
    """Run a script on several ranks and return what each printed; None for a rank that was killed."""

    def run(script, ranks, *arguments):
        command = sys.executable, Path(__file__).with_name(script), tmp_path
        with contextlib.ExitStack() as stack:
            processes = [
                stack.enter_context(Process(*command, rank, ranks, *arguments, start_new_session=True))
                for rank in range(ranks)
            ]
            endings = [process.wait(120) for process in processes]
        assert {ending.code for ending in endings} <= {0, -signal.SIGKILL}, endings
        return [json.loads(ending.stdout or "null") for ending in endings]

    return run


@pytest.mark.parametrize("ranks", [1, 2, 3, 4, 5])
def test_random_collectives_give_the_bits_that_numpy_gives(launch, ranks):
    checked = ["all_gather", "all_reduce", "all_to_all", "broadcast", "permute", "reduce_scatter"]
    expected = {"hosts": [0] * ranks, "reason": None, "checked": checked}
    assert launch("shm_values.py", ranks, "126") == [expected] * ranks


def test_a_mismatch_raises_on_every_member_and_closes_only_that_lane(launch):
    evidence = {
        "size": ["4000000 bytes", " 16 bytes"],
        "empty": [" 0 bytes", " 16 bytes"],
        "dtype": ["int32", "float32"],
        "op": ["max", "sum"],
        "root": ["from rank 0", "from rank 2"],
        "collective": ["barrier", "all_reduce"],
        "order": ["member order"],
    }
    for seen in launch("shm_faults.py", 3, "mismatch"):
        for case, phrases in evidence.items():
            first, second, other_lane = seen[case]
            assert first.startswith("CommunicationError")
            for phrase in ["Ranks disagree", "rank 2 called", *phrases]:
                assert phrase in first
            assert "earlier failure" in second
            assert other_lane == "ok"


def test_members_whose_digests_differ_all_know_it_and_stay_in_step(launch):
    assert launch("shm_faults.py", 3, "digests") == [[[False, False, False, True], "ok", "OverflowError"]] * 3


def test_a_timeout_names_the_absent_rank_and_reaches_the_other_waiters(launch):
    for seen in launch("shm_faults.py", 3, "timeout")[:2]:
        assert seen.startswith("CommunicationTimeoutError")
        assert "Rank 0 waited 0.3 s for rank 2 in all_reduce" in seen


def test_ctrl_c_ends_a_wait_and_reaches_the_other_waiters(launch):
    (first, second), (peer, _), _ = launch("shm_faults.py", 3, "interrupt")
    assert first.startswith("KeyboardInterrupt")
    assert "earlier failure" in second
    assert peer.startswith("CommunicationError")
    assert "Rank 0 was interrupted" in peer


@pytest.mark.parametrize(("how", "verb"), [("kill", "died"), ("kill-in-call", "died"), ("close", "closed")])
def test_a_departed_rank_is_named_long_before_the_timeout(launch, how, verb):
    for seen in launch("shm_faults.py", 3, "departure", how)[:2]:
        assert seen.startswith("CommunicationError")
        assert f"Rank 2 {verb}" in seen


def test_a_rank_outside_the_group_may_leave(launch):
    assert launch("shm_faults.py", 3, "bystander") == ["ok"] * 3


def test_misuse_is_refused_and_the_memory_is_small_private_and_nameless(launch):
    results = launch("shm_faults.py", 2, "misuse")
    for seen in results:
        assert {error.partition(":")[0] for error in seen["arguments"]} == {"ArgumentError"}
        assert seen["stranger"] is None
        # Size, bytes reserved, mode, and links: a file with no name cannot be left behind.
        assert seen["files"] == [[12 * MIB, 12 * MIB, 0o600, 0]]
        assert "forked child" in seen["child"]
        assert seen["afterwards"] == "ok"
        assert "has closed" in seen["closed"]
        assert seen["left"] == []
    assert "another thread" in results[0]["second thread"]
    assert "closed its shared memory during barrier" in results[0]["first thread"]


@pytest.mark.parametrize(
    ("cause", "reason"),
    [
        ("no-room", "on rank 0, distcore could not reserve 18 MiB in /dev/shm"),
        ("switch", "on rank 1, DISTCORE_SHARED_MEMORY is 0"),
        ("no-extension", "on rank 1, the shared-memory kernel is not compiled"),
    ],
)
def test_all_ranks_fall_back_together(launch, cause, reason):
    first, *others = launch("shm_faults.py", 3, "fallback", cause)
    assert others == [first, first]
    assert first[0].startswith(reason)
    assert first[1:] == [cause == "switch", [0, 0, 0], None, []]


def test_ranks_that_cannot_reach_each_other_get_a_segment_per_host(launch):
    hosts = [0, 1, 0, 1]
    assert launch("shm_faults.py", 4, "two_hosts") == [
        [hosts, None, total] for total in (101, 1010, 101, 1010)
    ]


def test_probe_gives_a_reason_only_when_there_is_one(monkeypatch):
    assert probe() is None
    monkeypatch.setenv("DISTCORE_SHARED_MEMORY", "0")
    assert probe() == "DISTCORE_SHARED_MEMORY is 0"
    monkeypatch.setenv("DISTCORE_SHARED_MEMORY", "perhaps")
    assert "whole number" in probe()
