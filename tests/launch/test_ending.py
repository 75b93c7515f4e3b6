"""However a job ends, none of its processes is left."""

import os
import signal
from pathlib import Path

import pytest

FAMILY = """
start_daemon()
mark(f"rank{RANK}")
await_marks("rank0", "rank1")
"""
FOR_EVER = FAMILY + "time.sleep(200)"


def test_a_successful_job_leaves_no_daemon(jobs):
    result = jobs.run("-n", "2", jobs.script(FAMILY))
    assert (result.returncode, result.stderr, jobs.states()) == (0, b"", {})


@pytest.mark.parametrize(
    ("failure", "code", "line"),
    [
        ("sys.exit(7)", 7, b"distcore: rank 1 exited with code 7"),
        ("os.kill(os.getpid(), signal.SIGKILL)", 137, b"distcore: rank 1 was killed by SIGKILL"),
    ],
)
def test_the_first_failure_gives_the_exit_code(jobs, failure, code, line):
    on_term = 'signal.signal(signal.SIGTERM, lambda *_: (os.write(1, b"asked\\n"), os._exit(9)))'
    script = jobs.script(
        f"{FAMILY}if RANK == 1: await_marks('armed'); {failure}\n{on_term}\nmark('armed')\ntime.sleep(200)"
    )
    result = jobs.run("-n", "2", script)
    assert (result.returncode, result.stderr.splitlines()[-1], jobs.states()) == (code, line, {})
    assert result.stdout == b"[0] asked\n"


def test_processes_that_ignore_sigterm_are_killed(jobs):
    script = jobs.script(
        f"signal.signal(signal.SIGTERM, signal.SIG_IGN){FAMILY}sys.exit(3) if RANK else time.sleep(200)"
    )
    assert (jobs.run("-n", "2", script).returncode, jobs.states()) == (3, {})


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1])
def test_a_signal_ends_the_job(jobs, number):
    launcher = jobs.start("-n", "2", jobs.script(FOR_EVER), process_group=0)
    jobs.await_marks("rank0", "rank1")
    os.killpg(launcher.pid, number)
    result = jobs.finish(launcher)
    assert (result.returncode, jobs.states()) == (128 + number, {})
    assert result.stderr.endswith(f"distcore: the job was stopped by {number.name}\n".encode())
    assert (b"[1] KeyboardInterrupt" in result.stderr) == (number == signal.SIGINT)


def test_after_sigterm_ranks_have_their_grace_and_their_children(jobs):
    """Rank 0 takes longer than any other ending allows, and rank 1 never ends."""
    script = jobs.script(
        "import subprocess\n"
        "child = subprocess.Popen(['sleep', '200'])\n"
        "save = lambda *_: (time.sleep(4), print('saved', child.poll(), flush=True), os._exit(0))\n"
        f"signal.signal(signal.SIGTERM, signal.SIG_IGN if RANK else save){FOR_EVER}"
    )
    launcher = jobs.start("-n", "2", "--grace", "6", script)
    jobs.await_marks("rank0", "rank1")
    launcher.terminate()
    result = jobs.finish(launcher)
    assert (result.returncode, result.stdout, jobs.states()) == (143, b"[0] saved None\n", {})


@pytest.mark.parametrize("kill", [os.kill, os.killpg])
def test_a_killed_launcher_leaves_nothing(jobs, kill):
    launcher = jobs.start("-n", "2", jobs.script(FOR_EVER), process_group=0)
    jobs.await_marks("rank0", "rank1")
    assert len(jobs.states()) == 4
    kill(launcher.pid, signal.SIGKILL)
    jobs.until(lambda: not jobs.states())


def test_a_killed_supervisor_is_reported(jobs):
    script = jobs.script("""
        if os.fork() == 0:
            mark("child")
        else:
            await_marks("child")
            mark("rank0")
            os.kill(os.getppid(), signal.SIGKILL)
        time.sleep(200)
    """)
    result = jobs.run("-n", "1", script)
    assert (result.returncode, result.stderr) == (
        137,
        b"distcore: the job's supervisor was killed by SIGKILL\n",
    )
    jobs.until(lambda: not jobs.states())


def test_a_hangup_is_ignored_under_nohup(jobs):
    launcher = jobs.start("-n", "1", jobs.script("mark('rank0'); await_marks('go')"), through=["nohup"])
    jobs.await_marks("rank0")
    launcher.send_signal(signal.SIGHUP)
    Path("go.pid").touch()
    assert jobs.finish(launcher).returncode == 0


def test_ctrl_z_pauses_the_whole_job(jobs):
    launcher = jobs.start("-n", "2", jobs.script("print('up')" + FOR_EVER), process_group=0)
    jobs.await_marks("rank0", "rank1")
    launcher.send_signal(signal.SIGTSTP)
    jobs.until(lambda: list(jobs.states().values()) == ["T"] * 4)
    assert os.WIFSTOPPED(os.waitpid(launcher.pid, os.WUNTRACED)[1])
    launcher.send_signal(signal.SIGCONT)
    jobs.until(lambda: "T" not in jobs.states().values())
    launcher.terminate()
    assert (jobs.finish(launcher).returncode, jobs.states()) == (143, {})


def test_a_closed_stdout_ends_the_job_quietly(jobs):
    launcher = jobs.start("-n", "2", jobs.script(FAMILY + "while True: print('more')"))
    assert launcher.stdout.readline().endswith(b"] more\n")
    launcher.stdout.close()
    assert (launcher.wait(60), launcher.stderr.read(), jobs.states()) == (141, b"", {})


def test_a_reader_that_takes_nothing_does_not_hold_up_a_failure(jobs):
    script = jobs.script(
        FAMILY
        + """
if RANK == 1:
    await_marks("flooded")
    sys.exit(5)
os.write(1, b"line\\n" * 20_000)
mark("flooded")
while True: print("more")
"""
    )
    launcher = jobs.start("-n", "2", script)
    assert (launcher.wait(60), jobs.states()) == (5, {})
    assert launcher.stderr.read() == b"distcore: rank 1 exited with code 5\n"


def test_a_full_disk_is_reported(jobs):
    with open("/dev/full", "wb") as full:
        result = jobs.run("-n", "2", jobs.script("print('lost')"), stdout=full)
    assert result.returncode == 1
    assert result.stderr.startswith(b"distcore: could not write the job's output: [Errno 28]")
