"""The devices of one process: copies and NCCL among them, and side streams on them."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from distcore.backend import LocalDevices, Worker
from distcore_torch import _private


class TorchDevices(LocalDevices):
    """PyTorch has one CPU device, so several CPU devices of a process are the same one."""

    def __init__(self, natives: Sequence[torch.device]) -> None:
        super().__init__(natives, torch.device("cpu"))

    def of(self, tensor: torch.Tensor) -> torch.device:
        return tensor.device

    def move(self, tensor: torch.Tensor, device: torch.device | None) -> torch.Tensor:
        return tensor if device is None else tensor.to(device)

    def all_reduce(
        self, tensors: Sequence[torch.Tensor], devices: Sequence[torch.device], op: str
    ) -> list[torch.Tensor] | None:
        inputs = [tensor.contiguous() for tensor in tensors]
        if not inputs[0].is_cuda:
            return None
        outputs = [torch.empty_like(tensor) for tensor in inputs]
        _private.nccl_all_reduce(inputs, outputs, op)
        return outputs


class SideStreams:
    """A second stream on each GPU, whose work overlaps with the program's. A CPU has none."""

    def __init__(self, devices: Sequence[torch.device]) -> None:
        self._streams = [torch.cuda.Stream(device) for device in devices if device.type == "cuda"]

    def __bool__(self) -> bool:
        return bool(self._streams)

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        """Return a scope whose work goes to these streams, after what this thread has asked for."""
        with contextlib.ExitStack() as scopes:
            for stream in reversed(self._streams):  # Choosing a stream also chooses its device.
                stream.wait_stream(torch.cuda.current_stream(stream.device))
                scopes.enter_context(torch.cuda.stream(stream))
            yield

    def join(self) -> None:
        """Put this thread's later work after theirs. The host does not wait."""
        for stream in self._streams:
            torch.cuda.current_stream(stream.device).wait_stream(stream)

    def mark(self) -> Callable[[], None]:
        """Return a function that does what `join` does, for only the work that they have now."""
        events = [(stream.device, stream.record_event()) for stream in self._streams]

        def join() -> None:
            for device, event in events:
                torch.cuda.current_stream(device).wait_event(event)

        return join


class StreamWorker(Worker):
    """On GPUs a task runs at once, on side streams. NCCL may deadlock if two threads launch its kernels."""

    def __init__(self, devices: Sequence[torch.device]) -> None:
        super().__init__()
        self._streams = SideStreams(devices)
        self.has_streams = bool(self._streams)
        self._joins = WeakIdKeyDictionary()
        """For each tensor that a started task has made, how to wait for that task and no later one."""

    def submit(self, task: Callable[[], None]) -> None:
        if not self._streams:
            super().submit(task)
            return
        with self._streams.current():
            task()

    def start(self, task: Callable[[], Any]) -> Future[Any]:
        future = super().start(task)
        if self._streams and not future.exception():
            join = self._streams.mark()
            for tensor in future.result():
                self._joins[tensor] = join
        return future

    def borrow(self, tensors: Iterable[torch.Tensor]) -> None:
        # The allocator gives freed memory straight back to the stream that asked for it, unless it is told.
        for tensor in tensors if self._streams else ():
            for part in _private.sparse_parts(tensor) if tensor.is_sparse else (tensor,):
                if part.is_cuda:
                    part.record_stream(torch.cuda.current_stream(part.device))

    def receive(self, tensors: Iterable[torch.Tensor]) -> None:
        tensors = list(tensors)
        for join in {self._joins.get(each, self._streams.join) for each in tensors} or {self._streams.join}:
            join()
        self.borrow(tensors)
