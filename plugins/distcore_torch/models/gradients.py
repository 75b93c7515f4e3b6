"""Averaging gradients of every layout over the ranks, and knowing which an optimizer has used."""

from collections.abc import Sequence
from typing import cast

import torch

from distcore.allreduce import Peers, Reduction
from distcore.backend import Entries, gather_entries
from distcore_torch import _private
from distcore_torch.memory import memory_order, sendable
from distcore_torch.transport.checks import require_all

_ON_EVERY_RANK = (
    "This gradient is needed at once, so every rank must run the same blocks in the same order, with the "
    "same hooks on their parameters."
)
_USED = "_distcore_used"
"""The attribute in which a gradient has its versions at the latest step."""


def mark_used(gradient: torch.Tensor) -> None:
    """Note that an optimizer's step has used a gradient."""
    vars(gradient)[_USED] = _versions(gradient)


def is_used(gradient: torch.Tensor) -> bool:
    """Whether a step has, and the gradient has not changed since."""
    return _USED in vars(gradient) and bool(vars(gradient)[_USED] == _versions(gradient))


def _versions(gradient: torch.Tensor) -> tuple[int, int]:
    return _private.version(gradient), _private.version(_private.shard_of(gradient))


def average_dense(
    peers: Peers, reduction: Reduction, gradients: Sequence[torch.Tensor], layouts: Sequence[torch.Tensor]
) -> None:
    """Average in place. Elements travel in the memory order of `layouts`, which all ranks have in common.

    Errors are fed back to the next gradients with the same `layouts`, so those are the parameters.
    """
    views = []
    for gradient, layout in zip(gradients, layouts, strict=True):
        view = gradient if layout.is_contiguous() else gradient.permute(memory_order(layout))
        views.append(torch.view_as_real(view) if view.is_complex() else view)
    for view, result in zip(
        views, reduction(peers, views, overwrite=True, keys=list(map(id, layouts))), strict=True
    ):
        peers.ops.write(view, result)


def average(
    peers: Peers, reduction: Reduction, gradients: Sequence[torch.Tensor], parameters: Sequence[torch.Tensor]
) -> list[torch.Tensor]:
    """Return the means of gradients that are all sparse, or all dense and may be overwritten."""
    if gradients[0].is_sparse:
        return [average_sparse(peers, reduction, gradient) for gradient in gradients]
    average_dense(peers, reduction, gradients, parameters)
    return list(gradients)


def mean_gradient(batch: Peers, reduction: Reduction, name: str, gradient: torch.Tensor) -> torch.Tensor:
    """Return one gradient's mean over the shards of the batch, dense, in the middle of a backward pass."""
    require_all(batch, f"reduce the gradient of {name}", _ON_EVERY_RANK)
    result = gradient.detach().to_dense().resolve_conj().clone(memory_format=torch.contiguous_format)
    sent = sendable(result)
    with batch.routine():
        batch.ops.write(sent, reduction(batch, [sent], overwrite=True)[0])
    return result


def average_sparse(peers: Peers, reduction: Reduction, gradient: torch.Tensor) -> torch.Tensor:
    """Return the mean of sparse gradients, sending only the entries that each rank has."""
    own = peers.ops.entries(gradient.coalesce())
    return peers.ops.from_entries(gather_entries(peers, reduction, cast(Entries, own), peers.size)).coalesce()


def zeros(parameter: torch.Tensor, sparse_dims: int | None) -> torch.Tensor:
    """Return the gradient of an unused parameter: dense, or with that many sparse dimensions."""
    dtype = parameter.grad_dtype or parameter.dtype
    if sparse_dims is None:
        return torch.zeros_like(parameter, dtype=dtype)
    indices = parameter.new_empty((sparse_dims, 0), dtype=torch.int64)
    values = parameter.new_empty((0, *parameter.shape[sparse_dims:]), dtype=dtype)
    return torch.sparse_coo_tensor(indices, values, parameter.shape, check_invariants=False)
