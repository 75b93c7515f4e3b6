"""The private APIs of PyTorch that placement and parameter servers need."""

from typing import Any

import torch
from torch import nn
from torch.distributed import rpc


def version_of(tensor: torch.Tensor) -> int:
    """Return a number that every change in place raises, unless it goes through ``data``."""
    return int(tensor._version)


def unsaved_buffers(module: nn.Module) -> set[str]:
    """Return the names of a module's own buffers that are no part of its state, such as caches."""
    return set(module._non_persistent_buffers_set)


def rpc_options(**options: Any) -> Any:
    """Return options for plain TCP. TensorPipe's shared memory keeps a core spinning in every process."""
    return rpc.TensorPipeRpcBackendOptions(_transports=["uv"], _channels=["basic"], **options)
