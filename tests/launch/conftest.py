import contextlib
import itertools
import os
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest

from distcore.cluster import Address
from distcore.launch.cores import THREAD_VARIABLES

PATIENCE = 60

# Scripts meet through files in their folder, so that no test depends on how fast a process starts.
PRELUDE = """\
import os, signal, sys, time
RANK = int(os.environ["DISTCORE_RANK"])

def mark(name):
    with open(f"{name}.part", "w") as file:
        file.write(str(os.getpid()))
    os.rename(f"{name}.part", f"{name}.pid")

def await_marks(*names):
    while not all(os.path.exists(f"{name}.pid") for name in names):
        time.sleep(0.01)

def start_daemon():
    if os.fork() == 0:
        os.setsid()
        if os.fork() == 0:
            mark(f"daemon{RANK}")
            time.sleep(200)
        os._exit(0)
    await_marks(f"daemon{RANK}")

"""


class Jobs:
    """Writes scripts into the working directory, runs them and follows the processes that leave a mark."""

    def __init__(self):
        self.started = []
        self._numbers = itertools.count()

    def script(self, body):
        path = Path(f"script{next(self._numbers)}.py")
        path.write_text(PRELUDE + textwrap.dedent(body))
        return str(path)

    def start(self, *arguments, through=(), **options):
        def default_signals():
            for number in (signal.SIGINT, signal.SIGHUP, signal.SIGTSTP):
                signal.signal(number, signal.SIG_DFL)

        defaults = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        command = [*through, sys.executable, "-m", "distcore", "run", *arguments]
        self.started.append(subprocess.Popen(command, preexec_fn=default_signals, **defaults | options))
        return self.started[-1]

    def finish(self, process, given=None):
        stdout, stderr = process.communicate(given, timeout=PATIENCE)
        return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)

    def run(self, *arguments, **options):
        return self.finish(self.start(*arguments, **options))

    def start_node(self, node, nodes, address, *arguments):
        return self.start(f"--nodes={nodes}", f"--node-rank={node}", f"--coordinator={address}", *arguments)

    def start_nodes(self, *commands):
        """Start a launcher for each list of arguments, as the nodes of one job."""
        address = Address.free()
        return [self.start_node(node, len(commands), address, *words) for node, words in enumerate(commands)]

    def run_nodes(self, *commands):
        return list(map(self.finish, self.start_nodes(*commands)))

    def until(self, condition):
        deadline = time.monotonic() + PATIENCE
        while not condition():
            assert time.monotonic() < deadline, "the condition never held"
            time.sleep(0.02)

    def await_marks(self, *names):
        self.until(lambda: all(Path(f"{name}.pid").exists() for name in names))

    def states(self):
        """Return the state letter of every marked process that still runs."""
        found = {}
        for mark in Path().glob("*.pid"):
            with contextlib.suppress(OSError):
                state = Path(f"/proc/{mark.read_text()}/stat").read_text().rpartition(")")[2].split()[0]
                if state not in "ZX":
                    found[mark.stem] = state
        return found


@pytest.fixture
def jobs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in list(os.environ):
        if name.startswith("DISTCORE_") or name in (*THREAD_VARIABLES, "PYTHONUNBUFFERED"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    jobs = Jobs()
    yield jobs
    for process in jobs.started:
        with process:
            process.kill()
