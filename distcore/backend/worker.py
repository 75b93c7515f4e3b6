"""A thread that reduces while the program goes on."""

import queue
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import TypeVar

from distcore.control import threads
from distcore.tensors import Tensor

Result = TypeVar("Result")

_CLOSE_SECONDS = 2.0


class Worker:
    """Runs tasks in order on one thread. A backend whose devices have streams gives it one of its own."""

    def __init__(self) -> None:
        self._tasks: queue.Queue[Callable[[], None] | None] = queue.Queue()
        self._thread: threading.Thread | None = None
        self._starting = threading.Lock()

    def submit(self, task: Callable[[], None]) -> None:
        """Run a task that does not raise, after the earlier ones, on behalf of this thread."""
        with self._starting:
            if self._thread is None:
                # An executor's threads are joined at exit, which would wait for a rank that may have failed.
                self._thread = threading.Thread(target=self._serve, name="distcore-worker", daemon=True)
                self._thread.start()
        self._tasks.put(threads.hand_over(task))

    def start(self, task: Callable[[], Result]) -> Future[Result]:
        """Submit a task that has a result or an error."""
        future: Future[Result] = Future()

        def run() -> None:
            try:
                future.set_result(task())
            except BaseException as error:
                future.set_exception(error)

        self.submit(run)
        return future

    def wait(self) -> None:
        """Return once every task has run."""
        self._tasks.join()
        self.receive(())

    def borrow(self, tensors: Iterable[Tensor]) -> None:
        """In a task, keep these tensors' memory until the device has done what the task asks of it."""

    def receive(self, tensors: Iterable[Tensor]) -> None:
        """Let the calling thread use what finished tasks have written, and these tensors that they made."""

    def close(self) -> None:
        """End the thread, unless it is waiting for another rank."""
        if self._thread is not None:
            self._tasks.put(None)
            self._thread.join(_CLOSE_SECONDS)
            self._thread = None

    def _serve(self) -> None:
        while (task := self._tasks.get()) is not None:
            task()
            del task  # It holds tensors, which the program may be about to free.
            self._tasks.task_done()
        self._tasks.task_done()
