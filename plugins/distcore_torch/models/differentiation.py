"""Gradients with respect to tensors that may be distributed parameters."""

from typing import Any

import torch

from distcore_torch import _private
from distcore_torch.models.retired import successor_of
from distcore_torch.models.slots import SLOTS


def grad(outputs: Any, inputs: Any, grad_outputs: Any = None, **options: Any) -> tuple[Any, ...]:
    """Do what `torch.autograd.grad` does. The gradient of a sharded parameter is a fully reduced DTensor."""
    return tuple(torch.autograd.grad(outputs, inputs, grad_outputs, **options))


def is_managed(leaf: torch.Tensor) -> bool:
    """Whether `backward` already reduces the gradient of this leaf."""
    leaf = successor_of(leaf)
    return leaf in SLOTS or _private.shard_of(leaf) is not leaf
