"""Letting the processes that prepare a rank's input outlive a signal to the whole job.

A scheduler or torchrun signals every process at once. A rank that is to finish its step and save needs its
data workers until then. So they disregard these signals, and end when the rank tells them to or has gone.
"""

import contextlib
import functools
import multiprocessing.util
import os
import signal
import sys
import threading
import time
import weakref
from collections.abc import Collection, Iterator
from multiprocessing.process import BaseProcess
from typing import Any

PREEMPTION_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
"""Those by which a scheduler may announce the end of a job."""

LOADERS = ("torch.utils.data._utils.worker",)
POOLS = ("multiprocessing.pool", "concurrent.futures.process")
"""Workers are known by the module of their main function. Programs of any framework use PyTorch's loader."""

_TORCH_SIGNALS = "torch.utils.data._utils.signal_handling"
_CHECK_SECONDS = 0.1

_modules: list[str] = []
_start = BaseProcess.start


@contextlib.contextmanager
def protecting(modules: Collection[str]) -> Iterator[None]:
    """Return a scope in which new workers of some kinds are protected, for as long as they live."""
    global _start
    if not _modules and BaseProcess.start is not _start_worker:
        _start, BaseProcess.start = BaseProcess.start, _start_worker  # type: ignore[method-assign,assignment]
    _modules.extend(modules)
    try:
        yield
    finally:
        for module in modules:
            _modules.remove(module)
        if not _modules and BaseProcess.start is _start_worker:
            BaseProcess.start = _start  # type: ignore[method-assign]


def protect_pools(resources: contextlib.ExitStack) -> None:
    """Protect the workers of Python's process pools too, until some resources are closed."""
    if POOLS[0] not in _modules:
        resources.enter_context(protecting(POOLS))


def _start_worker(process: Any) -> None:
    target = getattr(process, "_target", None)
    if getattr(target, "__module__", None) not in _modules:
        return _start(process)
    process._target = functools.partial(_work, os.getpid(), target)
    _start(process)
    process._popen.terminate = functools.partial(_terminate, weakref.proxy(process._popen))
    if process._popen.method == "forkserver":
        process.is_alive = functools.partial(_is_alive, process._popen)


def _is_alive(child: Any) -> bool:
    """The signal ends the fork server, after which Python takes its children for dead, with code 255."""
    with contextlib.suppress(ProcessLookupError):
        if child.poll() == 255:
            os.kill(child.pid, 0)
            return True
    return child.poll() is None


def _terminate(child: Any) -> None:
    """End a worker for `Process.terminate` or at exit, whose SIGTERM it would disregard."""
    if multiprocessing.util.is_exiting() and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # PyTorch's handler would report a crash.
    child.kill()


def _work(rank_process: int, target: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Run in the worker, in place of its main function."""
    is_child = os.getppid() == rank_process  # With a fork server, it is not.

    def rank_lives() -> bool:
        with contextlib.suppress(OSError):
            os.kill(rank_process, 0)
            return os.getppid() == rank_process or not is_child
        return False

    def end_with_rank(number: int) -> None:
        while rank_lives():
            time.sleep(_CHECK_SECONDS)
        os._exit(128 + number)

    def handle(number: int, frame: object) -> None:
        threading.Thread(target=end_with_rank, args=(number,), daemon=True).start()

    def install() -> None:
        for number in PREEMPTION_SIGNALS:
            signal.signal(number, handle)

    install()
    if torch_signals := sys.modules.get(_TORCH_SIGNALS):  # Its workers first install a handler of their own.
        own = torch_signals._set_worker_signal_handlers

        def install_both() -> None:
            own()
            install()

        vars(torch_signals)["_set_worker_signal_handlers"] = install_both
    if not is_child and target.__module__ in LOADERS:  # It would end with the fork server.
        sys.modules[target.__module__].ManagerWatchdog.is_alive = lambda watchdog: rank_lives()
    return target(*args, **kwargs)
