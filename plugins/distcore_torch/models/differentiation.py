"""Gradients with respect to tensors that may be distributed parameters."""

from typing import Any

import torch

from distcore_torch import _private
from distcore_torch.models.retired import successor_of
from distcore_torch.models.slots import SLOTS


def grad(outputs: Any, inputs: Any, grad_outputs: Any = None, **options: Any) -> tuple[Any, ...]:
    """Do what `torch.autograd.grad` does. The gradient of a sharded parameter is a fully reduced DTensor."""
    sources = [inputs] if isinstance(inputs, torch.Tensor) else inputs
    gradients = torch.autograd.grad(outputs, sources, grad_outputs, **options)
    # A leaf's own hook reduces its gradient. A tensor computed from parameters has none.
    return tuple(
        source.passed_on(gradient) if gradient is not None and hasattr(source, "passed_on") else gradient
        for source, gradient in zip(sources, gradients, strict=True)
    )


def is_managed(leaf: torch.Tensor) -> bool:
    """Whether `backward` already reduces the gradient of this leaf."""
    leaf = successor_of(leaf)
    return leaf in SLOTS or _private.shard_of(leaf) is not leaf
