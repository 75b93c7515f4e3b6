"""Copies and NCCL among the devices of one process."""

from collections.abc import Sequence

import torch

from distcore.backend import LocalDevices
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
