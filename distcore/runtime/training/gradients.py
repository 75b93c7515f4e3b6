"""Norms, clipping and accumulation of gradients that are already reduced."""

import math
import numbers
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from distcore.backend import Training
from distcore.control import threads
from distcore.errors import ArgumentError
from distcore.tensors import Tensor, nest


def global_norm(training: Training, gradients: Any) -> Tensor:
    """See `Runtime.global_norm`."""
    return _norm(training, _tensors(training, training.gradients_in(gradients))[0])


def _norm(training: Training, leaves: list[Tensor]) -> Tensor:
    if not leaves:
        return training.ops.from_numpy(np.zeros((), np.float32))
    if any(map(training.ops.is_global, leaves)) or any(map(training.ops.is_traced, leaves)):
        threads.require_owner_thread("The norm of sharded or traced gradients")
    return training.sum_of_squares(leaves) ** 0.5


def clip_by_global_norm(training: Training, gradients: Any, max_norm: float) -> tuple[Any, Tensor]:
    """See `Runtime.clip_by_global_norm`."""
    if not isinstance(max_norm, numbers.Real) or not 0 < max_norm < math.inf:
        raise ArgumentError(f"clip_by_global_norm: max_norm is {max_norm!r}. Give a finite number above 0.")
    leaves, rebuild = _tensors(training, training.gradients_in(gradients))
    norm = _norm(training, leaves)
    factor = 1 / training.ops.xp.clip(norm / max_norm, 1.0, math.inf)
    return rebuild([training.scale(leaf, factor) for leaf in leaves]), norm


def accumulate(
    training: Training, loss_fn: Callable[..., Any], model: Any, batches: Iterable[Any], weights: Any
) -> tuple[Tensor, Any]:
    """See `Runtime.accumulate`."""
    ops, batches = training.ops, list(batches)
    weights = [1.0] * len(batches) if weights is None else list(weights)
    if not batches or len(weights) != len(batches):
        raise ArgumentError(
            f"accumulate: there are {len(batches)} batches and {len(weights)} weights. Give at least one "
            "batch, and a weight for each or none."
        )
    weights = [float(w) if isinstance(w, numbers.Real) else ops.cast(w, "float32") for w in weights]
    whole = sum(weights)
    whole = (
        (whole or 1.0)
        if isinstance(whole, float)
        else ops.xp.where(whole == 0, ops.xp.ones_like(whole), whole)
    )
    total = None
    for batch, weight in zip(batches, weights, strict=True):

        def weighted(model: Any, batch: Any, share: Any = weight / whole) -> Tensor:
            loss = loss_fn(model, batch)
            return loss * (share if isinstance(share, float) else ops.cast(share, ops.dtype(loss)))

        total = _add(training, total, training.value_and_grad(weighted, False)(model, batch))
    loss, gradients = total or (None, None)
    training.keep_gradients(model, gradients)
    return loss, gradients


def _add(training: Training, left: Any, right: Any) -> Any:
    """Add two nests of one structure, in which a missing gradient is None."""
    if left is None or right is None:
        return right if left is None else left
    opened = nest.open_node(training.ops, left), nest.open_node(training.ops, right)
    if opened[0] is None or opened[1] is None:
        return left + right
    return opened[0][1]([_add(training, *pair) for pair in zip(opened[0][0], opened[1][0], strict=True)])


def _tensors(training: Training, tree: Any) -> tuple[list[Tensor], Callable[[list[Any]], Any]]:
    """Flatten gradients. A `Tiled` gives its storage, in which a gradient's padding is zero."""
    ops = training.ops
    leaves, rebuild = nest.flatten(ops, tree)
    for leaf in leaves:
        if not ops.is_tensor(leaf) and not isinstance(leaf, np.ndarray):
            raise ArgumentError(
                f"gradients{nest.path_of(ops, tree, leaf)} is a {type(leaf).__name__}, not a tensor."
            )
    return [leaf if ops.is_tensor(leaf) else ops.from_numpy(leaf) for leaf in leaves], rebuild
