"""`VarWrapper`: parameters, buffers and other leaf tensors as variables."""

from typing import Any

import torch

from distcore.backend import Storage, Write
from distcore.tensors import Tensor

_UPDATES = {"assign": torch.Tensor.copy_, "add": torch.Tensor.add_, "subtract": torch.Tensor.sub_}


class TensorStorage(Storage):
    def __init__(self, sharding: Any, raw: torch.Tensor) -> None:
        super().__init__(raw)
        self._sharding = sharding

    def read(self) -> Tensor:
        return self._sharding.copy(self.raw)

    def write(self, value: Tensor, how: Write) -> Any:
        target = self.raw
        with torch.no_grad():
            if self._sharding.ops.is_global(target):
                target, value = target.to_local(), self._sharding.dtensors.like(value, target).to_local()
                torch.autograd.graph.increment_version(self.raw)
            _UPDATES[how.update](target, value.to(target.device))
        return self.raw

    def replace(self, value: Tensor) -> None:
        old = self.raw
        with torch.no_grad():
            new = self._sharding.copy(value).requires_grad_(old.requires_grad)
        if isinstance(old, torch.nn.Parameter):
            new = torch.nn.Parameter(new, old.requires_grad)
        vars(new).update(vars(old))  # This also keeps a buffer a buffer.
        try:
            torch.utils.swap_tensors(old, new)
        except RuntimeError:  # One is a DTensor and the other is not, or a graph still uses the old one.
            self.raw = new
