"""Refusing to count again a whole batch's numbers that the program has copied into ordinary values."""

from collections.abc import Callable
from typing import Any

import numpy as np

from distcore.collectives.operands import HOST_VALUES
from distcore.errors import ArgumentError
from distcore.runtime.sharded.scope import current_scope
from distcore.tensors import TensorOps, nest
from distcore.tensors.totals import RecountCheck


def watch_sum(ops: TensorOps, name: str, tree: Any) -> Callable[[Any, int], None] | None:
    """Note the values of a nest before it is summed, if that sum needs checking.

    Return a function of the result and the number of ranks, which raises if the sum counted a batch again.
    """
    if (check := RecountCheck.begin(name)) is None or current_scope() or ops.is_tracing():
        return None
    try:
        leaves = nest.flatten(ops, tree)[0]
        given = {place: _array(ops, leaf) for place, leaf in enumerate(leaves) if _is_ordinary(ops, leaf)}
    except ArgumentError:  # The sum reports it to all ranks.
        return None

    def verify(result: Any, ranks: int) -> None:
        summed = nest.flatten(ops, result)[0]
        counted = [i for i, place in enumerate(given) if type(leaves[place]) is np.intp]
        check.verify_sum(
            list(given.values()), [_array(ops, summed[place]) for place in given], ranks, counted
        )

    return verify


def verify_gather(ops: TensorOps, tree: Any, result: Any, dim: int, ranks: int) -> None:
    """Raise if an `all_gather` of a nest has repeated a whole batch's rows."""
    if (check := RecountCheck.begin("all_gather")) is None or current_scope() or ops.is_tracing():
        return
    for leaf, whole in zip(nest.flatten(ops, tree)[0], nest.flatten(ops, result)[0], strict=True):
        if _is_ordinary(ops, leaf) and len(getattr(leaf, "shape", ())):
            check.verify_gather(
                np.array_split(np.moveaxis(_array(ops, whole), dim, 0), ranks), np.array_equal
            )


def _is_ordinary(ops: TensorOps, leaf: Any) -> bool:
    if ops.is_tensor(leaf):
        return not ops.is_global(leaf) and ops.own_rows(leaf) is leaf
    return isinstance(leaf, HOST_VALUES)


def _array(ops: TensorOps, leaf: Any) -> np.ndarray:
    return np.array(ops.to_numpy(ops.operand(leaf)) if ops.is_tensor(leaf) else leaf)
