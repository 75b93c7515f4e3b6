"""Averaging gradients of every layout over the ranks."""

from collections.abc import Sequence

import torch

from distcore.allreduce import Peers, Reduction
from distcore.allreduce.algorithm import Auto, Transport
from distcore.runtime.collectives import all_gather
from distcore.runtime.operands import Operands


def memory_order(tensor: torch.Tensor) -> list[int]:
    """Return the dimensions from the one with the largest stride to the one with the smallest."""
    dims = list(range(tensor.ndim))
    return dims if tensor.is_contiguous() else sorted(dims, key=tensor.stride, reverse=True)


def average_dense(
    peers: Peers, reduction: Reduction, gradients: Sequence[torch.Tensor], layouts: Sequence[torch.Tensor]
) -> None:
    """Average in place. Elements travel in the memory order of `layouts`, which all ranks have in common."""
    views = []
    for gradient, layout in zip(gradients, layouts, strict=True):
        view = gradient if layout.is_contiguous() else gradient.permute(memory_order(layout))
        views.append(torch.view_as_real(view) if view.is_complex() else view)
    for view, result in zip(views, reduction(peers, views, overwrite=True), strict=True):
        peers.ops.write(view, result)


def average_sparse(peers: Peers, reduction: Reduction, gradient: torch.Tensor) -> torch.Tensor:
    """Return the mean of sparse gradients, sending only the entries that each rank has."""
    gradient = gradient.coalesce()
    transport = reduction.algorithm if isinstance(reduction.algorithm, Transport) else Auto()
    entries = Operands(peers.ops, "backward", [gradient.indices().T, gradient.values() / peers.size])
    indices, values = all_gather(peers, entries, transport, 0)
    return torch.sparse_coo_tensor(indices.T, values, gradient.shape, check_invariants=False).coalesce()


def zeros(parameter: torch.Tensor, sparse_dims: int | None) -> torch.Tensor:
    """Return the gradient of an unused parameter: dense, or with that many sparse dimensions."""
    dtype = parameter.grad_dtype or parameter.dtype
    if sparse_dims is None:
        return torch.zeros_like(parameter, dtype=dtype)
    indices = parameter.new_empty((sparse_dims, 0), dtype=torch.int64)
    values = parameter.new_empty((0, *parameter.shape[sparse_dims:]), dtype=dtype)
    return torch.sparse_coo_tensor(indices, values, parameter.shape, check_invariants=False)
