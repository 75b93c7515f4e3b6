"""Gradients that have been accumulated, and that no optimizer's step has used yet."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch

from distcore.allreduce import Reduction
from distcore_torch import _private
from distcore_torch._private import grad_of, shard_of, untraced
from distcore_torch.models.gradients import average, is_used, mark_used, zeros
from distcore_torch.models.slots import SLOTS


@untraced
def note_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    """Mark the gradients that a step has just used."""
    with _private.unseen():
        for group in optimizer.param_groups:
            for gradient in map(grad_of, group["params"]):
                if gradient is not None:
                    mark_used(gradient)


def is_pending(parameter: torch.Tensor) -> bool:
    """Whether a parameter has a gradient that is new, or has changed, since the latest step."""
    with _private.unseen():
        gradient = grad_of(parameter)
        return gradient is not None and not is_used(gradient)


def is_zero(gradient: torch.Tensor) -> bool:
    """Whether this rank's part of a gradient is all zeros, as after ``zero_grad(set_to_none=False)``."""
    local = shard_of(gradient).detach()
    return not (local.coalesce().values() if local.is_sparse else local).any()


def is_unaveraged(parameter: torch.Tensor) -> bool:
    """Whether a parameter's gradient is this rank's own, as after a backward pass inside `no_sync`."""
    return parameter in SLOTS and bool(SLOTS[parameter].changed)


def fill(parameter: torch.Tensor, sparse_dims: int | None) -> None:
    """Give a parameter's gradient the layout that ranks have agreed on. If there is none, it is zeros."""
    if parameter.grad is None:
        parameter.grad = zeros(parameter.detach(), sparse_dims)
    elif sparse_dims is None and parameter.grad.is_sparse:
        parameter.grad = parameter.grad.to_dense()


@torch.no_grad()
def average_now(parameters: Iterable[torch.Tensor]) -> None:
    """Give every rank the mean so far. The next reduction then gives the same result, but for rounding."""
    groups = defaultdict(list)
    for parameter in filter(SLOTS.__contains__, parameters):
        SLOTS[parameter].changed = False
        groups[SLOTS[parameter].reducer, parameter.grad.is_sparse].append(parameter)
    for (reducer, is_sparse), members in groups.items():
        gradients = [shard_of(each.grad) for each in members]
        means = average(reducer.peers, Reduction("mean"), gradients, list(map(shard_of, members)))
        for parameter, mean in zip(members, means, strict=True) if is_sparse else ():
            parameter.grad = mean
