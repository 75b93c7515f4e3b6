"""`distcore run --trace`, with ranks that meet through files. The frameworks' tests trace real jobs."""

import json
import os
import subprocess
from pathlib import Path

import pytest
from trace_files import named, read_trace

from distcore.cli import main
from distcore.cluster import Address, journal
from distcore.cluster.journal import Event, Journal
from distcore.launch.summary import Arrivals, TraceSummary
from distcore.launch.trace import _clock

RANKS = """
from distcore import activity
from distcore.runtime import timeline
timeline.follow()
ATTEMPT = os.environ["DISTCORE_ATTEMPT"]

def meet(step, late):
    if RANK == late:
        await_marks(f"{ATTEMPT}-{step}-{1 - late}")
        time.sleep(0.2)
    with activity.Span(0, "all_reduce", 1 << 20, "ring"):
        mark(f"{ATTEMPT}-{step}-{RANK}")
        await_marks(f"{ATTEMPT}-{step}-0", f"{ATTEMPT}-{step}-1")

"""
STEPS = RANKS + "for step in range(3):\n    with timeline.span('step \"\\x1b'): meet(step, late=1)"


def check_steps(result):
    ranks = read_trace("out.json")
    assert list(ranks) == ["rank 0", "rank 1"]
    early, late = (named(slices, "all_reduce") for slices in ranks.values())
    for number, (first, second) in enumerate(zip(early, late, strict=True), 1):
        assert first["ts"] + 190_000 < second["ts"] < first["ts"] + first["dur"] + 50_000
        wanted = {"bytes": 1 << 20, "algorithm": "ring", "ranks": "all", "number": number}
        assert wanted.items() <= first["args"].items() & second["args"].items()
    assert [each["args"] for each in named(ranks["rank 0"], "waiting")] == [{"for": "rank 1"}] * 3
    assert (named(ranks["rank 1"], "waiting"), len(named(ranks["rank 1"], 'step "\x1b'))) == ([], 3)
    lines = result.stderr.decode().splitlines()
    assert lines[-3].split()[:4] == ["rank", "0", "3", "3.0"]
    assert lines[-1].startswith("distcore: the others waited most for rank 1")


def test_the_timeline_shows_who_waited_for_whom(jobs, monkeypatch):
    os.mkdir("scratch")
    monkeypatch.setenv("TMPDIR", os.path.abspath("scratch"))
    check_steps(jobs.run("-n", "2", "--trace", "out.json", script := jobs.script(STEPS)))
    assert {str(path) for path in Path().rglob("*") if path.suffix != ".pid"} == {
        "out.json",
        "scratch",
        script,
    }


def test_the_clocks_of_nodes_are_aligned(jobs):
    # A time namespace sets this node's clock a day ahead, where this user may make one.
    ways = [["unshare", *flags, "--time", "--monotonic=86400"] for flags in ([], ["--map-current-user"])]
    ahead = next((way for way in ways if subprocess.call([*way, "true"], stderr=subprocess.DEVNULL) == 0), ())
    script, address = jobs.script(STEPS), Address.free()
    first = jobs.start_node(0, 2, address, "-n1", "--trace=out.json", script)
    options = ["--nodes=2", "--node-rank=1", f"--coordinator={address}", "-n1", "--trace=other.json"]
    assert jobs.run(*options, script, through=ahead).returncode == 0
    check_steps(jobs.finish(first))
    assert not Path("other.json").exists()


def test_two_readings_take_out_offset_and_drift():
    def theirs(ours):
        return 5 * 10**14 + ours + ours // 10**4

    clock = _clock((theirs(10**9), 10**9), (theirs(10**13), 10**13))
    assert clock(theirs(7 * 10**12)) == pytest.approx(7 * 10**12, abs=10)


def test_killed_ranks_show_where_they_were_in_every_attempt(jobs):
    script = jobs.script(f"""{RANKS}
meet(0, late=0)
if RANK == 0:
    with activity.Span(0, "barrier"):
        mark(f"stuck{{ATTEMPT}}")
        time.sleep(200)
await_marks(f"stuck{{ATTEMPT}}")
with timeline.span("loading"):
    os.kill(int(open(f"stuck{{ATTEMPT}}.pid").read()), signal.SIGKILL)
    os.kill(os.getpid(), signal.SIGKILL)
""")
    result = jobs.run("-n", "2", "--max-restarts", "1", "--trace", "out.json", script)
    assert (result.returncode, result.stderr.endswith(b"was killed by SIGKILL\n")) == (137, True)
    ranks = read_trace("out.json")
    assert [each["args"].get("unfinished") for each in ranks["rank 0"] if each["name"] != "waiting"] == [
        None,
        True,
    ] * 2
    assert [each["args"] for each in named(ranks["rank 0"], "waiting")] == [{"for": "rank 1"}] * 2
    assert [each["args"] for each in named(ranks["rank 1"], "loading")] == [{"unfinished": True}] * 2
    marks = [each for each in json.loads(Path("out.json").read_text())["traceEvents"] if each["ph"] == "i"]
    assert [each["name"][7:] for each in marks] == ["was killed by SIGKILL"] * 2


@pytest.mark.parametrize("path", ["missing/out.json", ".", "/dev/full", ""])
def test_a_file_that_cannot_be_written_is_refused_before_the_job_starts(jobs, capfd, path):
    assert main(["run", "-n", "1", "--trace", path, jobs.script("print('started')")]) == 2
    captured = capfd.readouterr()
    assert (captured.out, "trace" in captured.err) == ("", True)


def test_only_an_earlier_trace_is_overwritten(jobs, capfd):
    script = Path(jobs.script("pass"))
    before = script.read_bytes()
    assert main(["run", "-n", "1", "--trace", str(script), str(script)]) != 0
    assert ("exists and is not a trace" in capfd.readouterr().err, script.read_bytes()) == (True, before)
    assert [jobs.run("-n", "1", "--trace", "out.json", str(script)).returncode for _ in "12"] == [0, 0]


def test_a_disk_that_fills_up_is_reported(jobs):
    script = jobs.script(
        "from distcore.runtime import timeline\nfor _ in range(6):\n with timeline.span('x'): 0"
    )
    # The limit would also cut short any bytecode that Python caches.
    small = ["sh", "-c", 'ulimit -f 1; PYTHONDONTWRITEBYTECODE=1 exec "$@"', "sh"]
    result = jobs.run("-n", "3", "--trace", "out.json", script, through=small)
    assert (result.returncode, b"could not write the trace to out.json" in result.stderr) == (1, True)
    assert read_trace("out.json") == {}


def test_a_journal_keeps_the_latest_events_and_a_span_that_outlasts_them():
    book = Journal(2, capacity=10)
    region, other = book.regions
    region.record(outer := Event(region.next_number(), 1, 0, name="é" * 100))
    for start in range(2, 1000):
        region.record(Event(region.next_number(), start, start + 1))
    region.record(outer._replace(end=2000))
    assert [(event.start, event.name) for event in region.events()[:2]] == [(1, "é" * 24), (991, "")]
    assert (len(region.events()), other.events(), os.fstat(book.descriptor).st_size) == (10, [], 11 * 256)
    book.close()


def test_a_ranks_own_child_does_not_write_into_another_file(jobs):
    child = (
        "import os; os.dup2(os.open('mine', os.O_CREAT | os.O_RDWR), "
        "int(os.environ['DISTCORE_JOURNAL'].split(':')[0])); "
        "from distcore.cluster import journal; print(journal.own())"
    )
    script = jobs.script(f"import subprocess; subprocess.run([sys.executable, '-c', {child!r}])")
    assert jobs.run("-n", "1", script).stdout == b"[0] None\n"


def test_the_summary_counts_overlapping_collectives_once():
    summary, second = TraceSummary(), 10**9
    summary.begin("rank 0")
    for number, (start, end) in enumerate([(1, 4), (2, 3), (3, 6), (10, 11)], journal.MAX_EVENTS):
        summary.count("rank 0", Event(number, start * second, 0, 2**20, turn=1), end * second)
    assert summary.lines()[1].split()[2:7] == ["4", "4.0", "6.000", "s", "60%"]
    assert "only the last 100,000 events" in summary.lines()[2]


def test_the_summary_counts_overlapping_waits_once():
    summary, second = TraceSummary(), 10**9
    summary.begin("rank 0")
    summary.begin("rank 1")
    for start, end in [(1, 5), (2, 5), (4, 6)]:
        summary.count("rank 0", Event(1, start * second, 0, turn=1), end * second)
        summary.count_wait("rank 0", "rank 1", start * second, end * second)
    assert summary.lines()[-1].endswith("for rank 1: 5.000 s, 100% of all waiting")


@pytest.mark.parametrize(("ranks", "turn"), [("0,1,3", 1), ("all", 1), ("0,1,...,9", 2)])
def test_a_rank_that_never_came_is_the_one_that_was_awaited(ranks, turn):
    def event(start, turn):
        return Event(turn, start, 0, turn=turn, group="g", ranks=ranks)

    arrivals, earlier = Arrivals(), [event(0, 1)] * (turn - 1)
    for rank, events in {0: [event(10, turn)], 1: [event(20, turn)], 3: []}.items():
        arrivals.add(rank, f"rank {rank}", earlier + events)
    arrivals.add(4, "rank 4", [])
    assert arrivals.awaited("rank 0", event(10, turn), 90) == ("rank 3", 90)
    assert arrivals.awaited("rank 1", event(20, turn), 80) == ("rank 3", 80)
