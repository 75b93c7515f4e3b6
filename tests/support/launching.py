"""Starting the processes of a test. Their output is kept, every wait has a limit, and none is left behind."""

import contextlib
import importlib
import inspect
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

SECONDS = 600
"""The default limit of a wait, which allows for a crowded machine."""
DISTCORE = [sys.executable, "-m", "distcore"]


def distcore_run(*arguments):
    """Return a command of the launcher. Tests run side by side, so its ranks are not pinned to cores."""
    return [*DISTCORE, "run", "--no-pin", *arguments]


class Ending(NamedTuple):
    code: int | None
    """None for a process that has not ended."""
    stdout: str
    stderr: str

    @property
    def output(self):
        return self.stdout + self.stderr

    def __str__(self):
        return f"code {self.code}\n{self.stdout[-4000:]}{self.stderr[-6000:]}"


class _Child:
    """A process that writes to files, which unlike pipes can be read at any time and never block it."""

    code = None

    def __init__(self):
        self._files = [tempfile.TemporaryFile("a+b") for _ in range(2)]  # noqa: SIM115

    def ending(self):
        """Return the exit code and the output so far."""
        code = self.code  # First, so that the output of a process that has ended is complete.
        texts = (os.pread(file.fileno(), os.fstat(file.fileno()).st_size, 0) for file in self._files)
        return Ending(code, *(text.decode(errors="replace") for text in texts))

    def wait_until(self, condition, timeout=SECONDS, pause=0.02):
        """Wait for a condition, and fail if the process ends first."""
        deadline = time.monotonic() + timeout
        while True:
            has_ended = self.code is not None
            if condition():
                return
            assert not has_ended, f"The process ended too soon, with {self.ending()}"
            assert time.monotonic() < deadline, f"Still waiting after {timeout} s, with {self.ending()}"
            time.sleep(pause)

    def wait(self, timeout=SECONDS):
        self.wait_until(lambda: self.code is not None, timeout)
        return self.ending()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()

    def close(self):
        self._end()
        for file in self._files:
            file.close()


class Process(_Child):
    """A command. `environ` adds to this process's environment, and the options are those of `Popen`."""

    def __init__(self, *command, environ=None, **options):
        super().__init__()
        streams = {"stdin": subprocess.DEVNULL, "stdout": self._files[0], "stderr": self._files[1]}
        self._process = subprocess.Popen(
            list(map(str, command)), env=os.environ | (environ or {}), **streams | options
        )
        self.pid, self._leads_group = self._process.pid, options.get("start_new_session")

    @property
    def code(self):
        return self._process.poll()

    def _end(self):
        self._process.terminate()  # Unlike SIGKILL, this lets a launcher end its ranks.
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(20)
        self._process.kill()
        self._process.wait()
        if self._leads_group:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)


class Forked(_Child):
    """A call in a copy of this process, which saves importing a framework again. Use it under `call_apart`.

    The copy leads a process group, and exits as a program does.
    """

    def __init__(self, function, *arguments, environ):
        super().__init__()
        self._code, self.is_stopped = None, False
        self.pid = os.fork()
        if not self.pid:
            os.setsid()
            for descriptor, file in enumerate(self._files, 1):
                os.dup2(file.fileno(), descriptor)
            os.environ.update(environ)
            tempfile.tempdir = None
            function(*arguments)
            sys.exit()

    @property
    def code(self):
        if self._code is None:
            has_changed, status = os.waitpid(self.pid, os.WNOHANG | os.WUNTRACED)
            if has_changed and os.WIFSTOPPED(status):
                self.is_stopped = True
            elif has_changed:
                self._code = os.waitstatus_to_exitcode(status)
        return self._code

    def _end(self):
        if self.code is None:
            os.kill(self.pid, signal.SIGKILL)
            self._code = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])


def run(*command, timeout=SECONDS, **options):
    """Run a command to its end."""
    with Process(*command, **options) as process:
        return process.wait(timeout)


def output_of(*command, **options):
    """Return the standard output of a command, which must succeed."""
    ending = run(*command, **options)
    assert ending.code == 0, str(ending)
    return ending.stdout


def call_apart(function, *arguments, launcher=(sys.executable,), **options):
    """Call a module's function in a fresh interpreter, which is safe to fork, and return the result.

    With a command of `distcore run` as the launcher, every rank calls it, and the result is rank 0's.
    """
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "arguments").write_bytes(pickle.dumps(arguments))
        output_of(*launcher, __file__, inspect.getfile(function), function.__name__, folder, **options)
        return pickle.loads(Path(folder, "result").read_bytes())


def _answer_call(file, name, folder):
    sys.path.insert(0, str(Path(file).parent))
    function = getattr(importlib.import_module(Path(file).stem), name)
    result = function(*pickle.loads(Path(folder, "arguments").read_bytes()))
    if os.environ.get("DISTCORE_RANK", "0") == "0":
        Path(folder, "result").write_bytes(pickle.dumps(result))


def children(pid):
    found = []
    for file in Path(f"/proc/{pid}/task").glob("*/children"):
        with contextlib.suppress(OSError):
            found += map(int, file.read_text().split())
    return found


def environ_of(pid):
    """Return the variables with which a process started, as ``NAME=value``, or none if it has gone."""
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/environ").read_text(errors="replace").split("\0")
    return []


if __name__ == "__main__":
    _answer_call(*sys.argv[1:])
