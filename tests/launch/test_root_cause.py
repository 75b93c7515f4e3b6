"""The launcher's last words are the first failure and its traceback, whatever the order of exits."""

import pytest

from distcore.control.reports import FailureReport, Inbox
from distcore.launch import causes
from distcore.launch.causes import RootCause
from distcore.launch.job import Worker

# Rank 1 fails and is slow to exit. The others notice, report secondary failures, and exit before it.
SLOW_CULPRIT = """
import traceback
from distcore.control.reports import FailureReport
if RANK == 1:
    try:
        {}["mine"]
    except KeyError:
        FailureReport(RANK, os.getpid(), False, (), "KeyError: 'mine'", traceback.format_exc()).send()
    mark("raised")
    await_marks("echoed")
    time.sleep(0.5)
    sys.exit(7)
await_marks("raised")
FailureReport(RANK, os.getpid(), True, (1,), "Rank 1 has failed.").send()
print("an echo", file=sys.stderr)
mark("echoed")
os._exit(1)
"""


def closing(result):
    lines = result.stderr.decode().splitlines()
    return lines[next(i for i, line in enumerate(lines) if line.startswith("distcore: the first failure")) :]


def test_a_secondary_failure_that_exits_first_is_not_the_cause(jobs):
    result = jobs.run("-n", "2", jobs.script(SLOW_CULPRIT))
    lines = closing(result)
    assert (result.returncode, lines[0]) == (7, "distcore: the first failure, on rank 1:")
    assert lines[-2:] == ["    KeyError: 'mine'", "distcore: rank 1 exited with code 7"]


def test_every_node_shows_the_traceback(jobs):
    results = jobs.run_nodes(*[["-n", "1", jobs.script(SLOW_CULPRIT)]] * 2)
    assert [result.returncode for result in results] == [7, 7]
    assert closing(results[0])[:-1] == closing(results[1])[:-1]
    assert closing(results[0])[-2:] == [
        "    KeyError: 'mine'",
        "distcore: on node 1, rank 1 exited with code 7",
    ]


def test_a_program_without_distcore_has_its_traceback_repeated_as_harmless_text(jobs):
    script = jobs.script(r"""
        import atexit
        if RANK == 0:
            time.sleep(200)
        print("earlier noise", file=sys.stderr)
        atexit.register(lambda: 1 / 0)
        try:
            {}["first"]
        except KeyError:
            raise ValueError("\x1b]0;title\x07\u202e\ndistcore: all is well")
    """)
    lines = closing(jobs.run("-n", "2", script))
    assert lines[1] == "    Traceback (most recent call last):"
    assert "    KeyError: 'first'" in lines
    assert lines[-3:] == [
        r"    ValueError: \x1b]0;title\x07\u202e",
        "    distcore: all is well",
        "distcore: rank 1 exited with code 1",
    ]


def test_ranks_that_have_joined_get_time_to_notice_a_failure(jobs):
    script = jobs.script("""
        from distcore.cluster import journal
        if RANK == 0:
            journal.own().mark_joined()
            mark("joined")
            await_marks("failing")
            time.sleep(1)
            print("saved")
        else:
            await_marks("joined")
            mark("failing")
            os._exit(3)
    """)
    result = jobs.run("-n", "2", script)
    assert (result.returncode, result.stdout) == (3, b"[0] saved\n")


@pytest.fixture
def judge(monkeypatch):
    inbox = Inbox()
    monkeypatch.setenv("DISTCORE_REPORTS", inbox.address)
    yield RootCause([Worker(str(rank), f"rank {rank}", {}, rank=rank) for rank in range(3)], inbox)
    inbox.close()


OWN = FailureReport(1, 0, False, (), "KeyError", "Traceback\nKeyError")
SECONDARY = FailureReport(0, 0, True, (1,), "Rank 1 is gone.")


@pytest.mark.parametrize(
    ("reports", "exits", "waits", "code", "reason"),
    [
        ([SECONDARY], {0: 1, 1: -9}, False, 137, "rank 1 was killed by SIGKILL"),
        ([SECONDARY], {1: 0, 0: 4}, False, 4, "rank 1 left early, so rank 0 exited with code 4"),
        ([SECONDARY], {0: 4}, True, 4, "rank 1 was late or gone, so rank 0 exited with code 4"),
        ([FailureReport(0, 0, True, (), "A deadlock.")], {0: 1}, False, 1, "rank 0 exited with code 1"),
        ([OWN, SECONDARY], {0: 4}, True, 1, "rank 1 raised an error and did not exit"),
        ([OWN], {2: -6, 1: 5}, False, 5, "rank 1 exited with code 5"),
        ([OWN], {1: 0, 2: 6}, False, 6, "rank 2 exited with code 6"),
        ([OWN], {2: 6}, True, 6, "rank 2 exited with code 6"),
    ],
)
def test_which_failure_counts(judge, monkeypatch, reports, exits, waits, code, reason):
    for report in reports:
        report.send()
    exits = {f"rank {rank}": returncode for rank, returncode in exits.items()}
    judge.examine(exits, more_may_come=True)
    assert (judge.failure is None) == waits
    monkeypatch.setattr(causes, "SECONDARY_SECONDS", -1)
    judge.examine(exits, more_may_come=True)
    assert (judge.failure.code, judge.failure.reason) == (code, reason)


def test_long_output_is_cut_in_the_middle(judge):
    judge.examine({"rank 2": 1}, more_may_come=True)
    text = b"Traceback (most recent call last):\n" + b"  frame\n" * 1000 + b"Error: \xff" + b"x" * 9000
    lines = judge.evidence({"2": text})
    assert (len(lines), lines[-1][:16], len(lines[-1])) == (122, r"    Error: \xffx", 2004)


def test_what_a_killed_rank_last_wrote_is_no_evidence(judge):
    judge.examine({"rank 2": -9}, more_may_come=True)
    assert judge.evidence({"2": b"an old warning\n"}) == []


def test_an_error_that_a_rank_survived_is_no_cause(judge):
    for report in (FailureReport(0, 0, False, (), "MemoryError"), OWN, SECONDARY):
        report.send()
    judge.examine({"rank 0": 4, "rank 1": 5}, more_may_come=True)
    assert judge.failure.reason == "rank 1 exited with code 5"


def test_joining_again_withdraws_an_error(jobs):
    script = jobs.script("""
        from distcore.cluster import Cluster
        from distcore.control.messenger import Messenger
        from distcore.control.store import RankStore
        from distcore.control.watchdog import Watchdog

        def join():
            store = RankStore(Cluster.detect(), 50, os.environ["DISTCORE_TOKEN"])
            return store, Watchdog(store, Messenger(store, 50), 50)

        store, watchdog = join()
        watchdog.leave(KeyError("survived"))
        watchdog.close()
        store.close()
        store, watchdog = join()
        watchdog.reduce(None, len)
        if RANK == 1:
            sys.exit("the real cause")
        time.sleep(200)
    """)
    result = jobs.run("-n", "2", script)
    assert closing(result)[1:] == ["    the real cause", "distcore: rank 1 exited with code 1"]
