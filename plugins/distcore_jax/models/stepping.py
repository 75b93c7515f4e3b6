"""One compiled training step, as `Runtime.compare` takes it."""

import sys
from collections.abc import Callable
from typing import Any

import jax

from distcore import ArgumentError
from distcore.backend import Step
from distcore_jax.models import parameters, structure, trees

Differentiate = Callable[[Any, Any], tuple[jax.Array, Any]]


def stepper(model: Any, optimizer: Any, differentiate: Differentiate) -> Callable[[Any], Step]:
    """Train an NNX model with an `nnx.Optimizer`, or a pytree with an Optax transformation."""
    if structure.is_object(model) and structure.is_object(optimizer):
        return _nnx_stepper(model, optimizer, differentiate)
    if structure.is_object(model) or not trees.is_transformation(optimizer):
        raise ArgumentError(
            f"compare: the model is a {type(model).__name__} and the optimizer a {type(optimizer).__name__}. "
            "Make an nnx.Optimizer for an NNX model, and an Optax transformation for a pytree."
        )
    state = optimizer.init(model)

    @jax.jit
    def update(params: Any, state: Any, batch: Any) -> Any:
        loss, gradients = differentiate(params, batch)
        updates, state = optimizer.update(gradients, state, params)
        return sys.modules["optax"].apply_updates(params, updates), state, loss, gradients

    def step(batch: Any) -> Step:
        nonlocal model, state
        model, state, loss, gradients = update(model, state, batch)
        return Step(loss, _by_path(gradients), _by_path(model))

    return step


def _nnx_stepper(model: Any, optimizer: Any, differentiate: Differentiate) -> Callable[[Any], Step]:
    def update(model: Any, optimizer: Any, batch: Any) -> Any:
        loss, gradients = differentiate(model, batch)
        optimizer.update(model, gradients)
        return loss, gradients

    compiled = sys.modules["flax.nnx"].jit(update)

    def step(batch: Any) -> Step:
        loss, gradients = compiled(model, optimizer, batch)
        return Step(loss, _by_path(gradients), _by_path(model))

    return step


def _by_path(tree: Any) -> dict[str, Any]:
    return {parameter.path: group[0].value for parameter, group in parameters.describe(tree)}
