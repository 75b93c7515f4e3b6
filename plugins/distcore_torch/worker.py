"""The thread that reduces gradients while backward runs."""

import queue
import threading
from collections.abc import Callable

import torch

_CLOSE_SECONDS = 2.0


class Worker:
    """Runs tasks in order on one thread and, on a GPU, on a stream of its own. Tasks do not raise."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._tasks: queue.Queue[tuple[Callable[[], None], torch.cuda.Event | None] | None] = queue.Queue()
        self._thread: threading.Thread | None = None

    def submit(self, task: Callable[[], None]) -> None:
        """Run a task after the earlier ones, and after what this thread has asked of the device so far."""
        if self._thread is None:
            # An executor's threads are joined at exit, which would wait for a rank that may have failed.
            self._thread = threading.Thread(target=self._serve, name="distcore-gradients", daemon=True)
            self._thread.start()
        ready = None if self._stream is None else torch.cuda.current_stream(self._device).record_event()
        self._tasks.put((task, ready))

    def wait(self) -> None:
        """Return once every task has run."""
        self._tasks.join()
        self.join_stream()

    def join_stream(self) -> None:
        """Order this thread's later work on the device after what tasks have asked of it so far."""
        if self._stream is not None:
            torch.cuda.current_stream(self._device).wait_stream(self._stream)

    def close(self) -> None:
        """End the thread, unless it is waiting for another rank."""
        if self._thread is not None:
            self._tasks.put(None)
            self._thread.join(_CLOSE_SECONDS)
            self._thread = None

    def _serve(self) -> None:
        if self._stream is not None:
            torch.cuda.set_device(self._device)
            torch.cuda.set_stream(self._stream)
        while (item := self._tasks.get()) is not None:
            self._run(*item)
            del item  # It holds gradients, which the program may be about to free.
            self._tasks.task_done()
        self._tasks.task_done()

    def _run(self, task: Callable[[], None], ready: torch.cuda.Event | None) -> None:
        if ready is not None:
            ready.wait()
        task()
