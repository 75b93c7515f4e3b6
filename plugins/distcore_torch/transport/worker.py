"""A worker with a stream of its own on each GPU."""

import functools
from collections.abc import Callable, Iterable, Sequence

import torch

from distcore.backend import Worker
from distcore_torch import _private


class StreamWorker(Worker):
    """A task also runs after what the thread that submits it has asked of the devices so far."""

    def __init__(self, devices: Sequence[torch.device]) -> None:
        super().__init__()
        self._streams = [torch.cuda.Stream(device) for device in devices if device.type == "cuda"]

    def submit(self, task: Callable[[], None]) -> None:
        events = [torch.cuda.current_stream(stream.device).record_event() for stream in self._streams]
        super().submit(functools.partial(self._run, task, events))

    def receive(self, tensors: Iterable[torch.Tensor]) -> None:
        for stream in self._streams:
            torch.cuda.current_stream(stream.device).wait_stream(stream)
        for tensor in tensors if self._streams else ():
            # Otherwise the allocator would hand freed memory back to the worker while it is still being read.
            for part in _private.sparse_parts(tensor) if tensor.is_sparse else (tensor,):
                if part.is_cuda:
                    part.record_stream(torch.cuda.current_stream(part.device))

    def _run(self, task: Callable[[], None], events: Sequence[torch.cuda.Event]) -> None:
        # Backwards, because choosing a stream also chooses its device.
        for stream, event in reversed(list(zip(self._streams, events, strict=True))):
            torch.cuda.set_stream(stream)
            stream.wait_event(event)
        task()
