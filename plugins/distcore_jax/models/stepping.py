"""One compiled training step, as `Runtime.compare` takes it."""

import sys
from collections.abc import Callable
from typing import Any

import jax

from distcore import ArgumentError
from distcore.backend import Step
from distcore_jax.models import parameters, structure, trees


def stepper(model: Any, optimizer: Any, loss_fn: Any, value_and_grad: Any) -> Callable[[Any], Step]:
    """Train an NNX model with an `nnx.Optimizer`, or a pytree with an Optax transformation.

    If `value_and_grad` is None, the framework's own is used.
    """
    is_nnx = structure.is_object(model)
    if not (structure.is_object(optimizer) if is_nnx else trees.is_transformation(optimizer)):
        raise ArgumentError(
            f"compare: the model is a {type(model).__name__} and the optimizer a {type(optimizer).__name__}. "
            "Make an nnx.Optimizer for an NNX model, and an Optax transformation for a pytree."
        )
    library = sys.modules["flax.nnx"] if is_nnx else jax
    state = optimizer if is_nnx else optimizer.init(model)

    @library.jit
    def update(model: Any, state: Any, batch: Any) -> Any:
        loss, gradients = (value_and_grad or library.value_and_grad)(loss_fn)(model, batch)
        if is_nnx:
            state.update(model, gradients)
            return model, state, loss, gradients
        updates, state = optimizer.update(gradients, state, model)
        return sys.modules["optax"].apply_updates(model, updates), state, loss, gradients

    def step(batch: Any) -> Step:
        nonlocal model, state
        model, state, loss, gradients = update(model, state, batch)
        return Step(loss, _by_path(gradients), _by_path(model))

    return step


def _by_path(tree: Any) -> dict[str, Any]:
    return {parameter.path: group[0].value for parameter, group in parameters.describe(tree)}
