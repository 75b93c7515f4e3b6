"""The devices of one process: copies and NCCL among them, and a background worker's streams on them."""

import functools
from collections.abc import Callable, Iterable, Sequence

import torch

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


class StreamWorker(Worker):
    """A task also runs after what the thread that submits it has asked of the devices so far."""

    def __init__(self, devices: Sequence[torch.device]) -> None:
        super().__init__()
        self._streams = [torch.cuda.Stream(device) for device in devices if device.type == "cuda"]

    def submit(self, task: Callable[[], None]) -> None:
        events = [torch.cuda.current_stream(stream.device).record_event() for stream in self._streams]
        super().submit(functools.partial(self._run, task, events))

    def borrow(self, tensors: Iterable[torch.Tensor]) -> None:
        # The allocator gives freed memory straight back to the stream that asked for it, unless it is told.
        for tensor in tensors if self._streams else ():
            for part in _private.sparse_parts(tensor) if tensor.is_sparse else (tensor,):
                if part.is_cuda:
                    part.record_stream(torch.cuda.current_stream(part.device))

    def receive(self, tensors: Iterable[torch.Tensor]) -> None:
        for stream in self._streams:
            torch.cuda.current_stream(stream.device).wait_stream(stream)
        self.borrow(tensors)

    def _run(self, task: Callable[[], None], events: Sequence[torch.cuda.Event]) -> None:
        # Backwards, because choosing a stream also chooses its device.
        for stream, event in reversed(list(zip(self._streams, events, strict=True))):
            torch.cuda.set_stream(stream)
            stream.wait_event(event)
        task()
