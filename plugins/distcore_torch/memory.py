"""Where a tensor's values lie in memory, and the form in which collectives take them."""

from typing import Any

import torch

from distcore.tensors import ITEM_SIZES


def dtype_name(tensor: torch.Tensor) -> str:
    """Return the dtype as the core spells it."""
    return str(tensor.dtype).removeprefix("torch.")


def storage_id(value: Any) -> int:
    """Return what identifies an ordinary tensor's storage, or 0."""
    is_ordinary = type(value) in (torch.Tensor, torch.nn.Parameter) and not value.is_meta
    return id(value.untyped_storage()) if is_ordinary and value.layout is torch.strided else 0


def byte_span(tensor: torch.Tensor) -> tuple[int, int]:
    """Return where a tensor's bytes begin and end in its storage."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.storage_offset() * tensor.itemsize, (tensor.storage_offset() + last + 1) * tensor.itemsize


def memory_order(tensor: torch.Tensor) -> list[int]:
    """Return the dimensions from the one with the largest stride to the one with the smallest."""
    dims = list(range(tensor.ndim))
    return dims if tensor.is_contiguous() else sorted(dims, key=tensor.stride, reverse=True)


def sendable(tensor: torch.Tensor) -> torch.Tensor:
    """Return a view in a dtype that collectives take: pairs for complex numbers, bytes for 8-bit floats."""
    if tensor.is_complex():
        return torch.view_as_real(tensor.resolve_conj())
    is_known = tensor.itemsize > 1 or dtype_name(tensor) in ITEM_SIZES
    return tensor if is_known else tensor.view(torch.uint8)
