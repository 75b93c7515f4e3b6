"""Standard input, output and error."""

import os
import pty
import random
import select
import subprocess
import sys

import pytest

from distcore.launch.lines import MAX_HELD_BYTES, LineMerger, OutputStream


def lines_of(output, rank):
    prefix = b"[%d] " % rank
    return [line.removeprefix(prefix) for line in output.split(b"\n") if line.startswith(prefix)]


def test_each_stream_keeps_its_destination_and_its_bytes(jobs):
    result = jobs.run("-n", "2", jobs.script(r"os.write(1, b'\xff\x00\n\nlast'); os.write(2, b'warning\n')"))
    for rank in (0, 1):
        assert lines_of(result.stdout, rank) == [b"\xff\x00", b"", b"last"]
    assert sorted(result.stderr.splitlines()) == [b"[0] warning", b"[1] warning"]


def test_lines_stay_whole_when_every_stream_shares_one_pipe(jobs):
    script = jobs.script("""
        for line in range(200):
            for part in range(5):
                os.write(1, b"%d" % RANK * 300)
                os.write(2, b"e" * 10)
            os.write(1, b"\\n")
            os.write(2, b"\\n")
    """)
    result = jobs.run("-n", "3", script, stderr=subprocess.STDOUT)
    expected = [b"[%d] " % rank + text for rank in range(3) for text in (b"%d" % rank * 1500, b"e" * 50)]
    assert sorted(result.stdout.splitlines()) == sorted(expected * 200)


def test_output_arrives_while_the_job_runs(jobs):
    launcher = jobs.start("-n", "2", jobs.script("RANK and print('early'); time.sleep(200)"))
    assert select.select([launcher.stdout], [], [], 60)[0]
    assert launcher.stdout.readline() == b"[1] early\n"


def test_huge_lines_arrive_complete_through_a_non_blocking_pipe(jobs):
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    launcher = jobs.start("-n", "2", jobs.script("sys.stdout.write('ab'[RANK] * 5_000_000)"), stdout=writer)
    os.close(writer)
    with open(reader, "rb") as pipe:
        output = pipe.read()
    assert launcher.wait(60) == 0
    assert [b"".join(lines_of(output, rank)) for rank in (0, 1)] == [b"a" * 5_000_000, b"b" * 5_000_000]


def test_only_rank_0_reads_standard_input(jobs):
    script = jobs.script("RANK or await_marks('read1'); print(repr(sys.stdin.read())); mark(f'read{RANK}')")
    result = jobs.finish(jobs.start("-n", "2", script, stdin=subprocess.PIPE), b"text")
    assert sorted(result.stdout.splitlines()) == [b"[0] 'text'", b"[1] ''"]


def test_closed_standard_streams_do_no_harm(jobs):
    script = jobs.script("print(sys.stdin.read()); sys.exit(4)")
    result = jobs.run("-n", "1", script, through=["sh", "-c", 'exec "$@" <&- >&-', "sh"])
    assert (result.returncode, result.stderr) == (4, b"distcore: rank 0 exited with code 4\n")


def test_prompts_and_ctrl_c_work_on_a_terminal(jobs):
    script = jobs.script("""
        if RANK == 0:
            name = input("name? ")
            breakpoint()
            print("resumed")
        time.sleep(200)
    """)
    user, terminal = pty.openpty()
    log_in = [sys.executable, "-c", "import os, sys; os.login_tty(0); os.execv(sys.argv[1], sys.argv[1:])"]
    launcher = jobs.start("-n", "2", script, through=log_in, stdin=terminal)
    try:
        for expected, reply in [
            (b"[0] name? ", b"ada\n"),
            (b"(Pdb) ", b"name.upper()\n"),
            (b"'ADA'", b"continue\n"),
            (b"resumed", b"\x03"),
            (b"stopped by SIGINT", b""),
        ]:
            seen = b""
            while expected not in seen:
                assert select.select([user], [], [], 60)[0], seen
                seen += os.read(user, 4096)
            os.write(user, reply)
        assert launcher.wait(60) == 130
    finally:
        os.close(user)
        os.close(terminal)


@pytest.mark.parametrize(
    ("writes", "expected"),
    [
        ([(0, b"\r10%"), (0, b"\r20%"), (0, b"\n")], b"[0] 10%\r[0] 20%\n"),
        ([(0, b"10%\r"), (1, b"news\n"), (0, b"20%\r")], b"[0] 10%\r\n[1] news\n[0] 20%\r"),
        ([(0, b"a\r\n\r\n")], b"[0] a\r\n[0] \r\n"),
        ([(0, b"a\r"), (0, b"\n")], b"[0] a\r\n"),
        ([(0, b"a\r"), (1, b"b\n"), (0, b"\n")], b"[0] a\r\n[1] b\n"),
    ],
)
def test_carriage_returns(writes, expected):
    merger, sources = LineMerger(), [OutputStream(b"[0] "), OutputStream(b"[1] ")]
    assert b"".join(merger.feed(sources[rank], data) for rank, data in writes) == expected


def test_an_endless_line_is_not_held():
    merger, source = LineMerger(), OutputStream(b"[0] ")
    passed = sum(len(merger.feed(source, bytes(1 << 16))) for _ in range(100))
    assert passed >= (100 << 16) - MAX_HELD_BYTES


@pytest.mark.parametrize("seed", range(5))
def test_any_chunking_gives_each_source_its_own_lines(seed):
    rng = random.Random(seed)
    texts = [bytes(rng.choices(b"ab\xff\n", k=500)) + b"\n" for _ in range(3)]
    merger, sources = LineMerger(), [OutputStream(b"[%d] " % rank) for rank in range(3)]
    left, output = list(texts), b""
    while any(left):
        rank, size = rng.randrange(3), rng.randrange(1, 12)
        output += merger.feed(sources[rank], left[rank][:size])
        left[rank] = left[rank][size:]
    assert [lines_of(output, rank) for rank in range(3)] == [text.split(b"\n")[:-1] for text in texts]
