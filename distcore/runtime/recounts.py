"""Refusing a sum over ranks of whole-batch numbers that the program has copied into an ordinary tensor."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from distcore.errors import ArgumentError
from distcore.runtime.sharded.scope import current_scope
from distcore.tensors import TensorOps, examples, nest
from distcore.tensors.totals import Totals


def checked_sum(ops: TensorOps, tree: Any, ranks: int, add_up: Callable[[], Any]) -> Any:
    """Return what `add_up` makes of a nest. Only the result shows whether all ranks gave the same."""
    if current_scope() or ops.is_tracing() or examples.is_per_rank():
        return add_up()
    try:
        leaves = nest.flatten(ops, tree)[0]
    except ArgumentError:  # The sum reports it to all ranks.
        return add_up()
    given = {place: _values(ops, leaf) for place, leaf in enumerate(leaves) if _is_small(ops, leaf)}
    result = add_up()
    summed = nest.flatten(ops, result)[0] if given else []
    for place, values in given.items():
        if Totals.was_counted_again(values, _values(ops, summed[place]), ranks):
            raise ArgumentError(
                f"all_reduce: a value {Totals.REFUSAL} If it is this rank's own, and only happens to equal a "
                "number of the batch, add up the result of rt.all_gather."
            )
    return result


def _is_small(ops: TensorOps, leaf: Any) -> bool:
    if isinstance(leaf, np.ndarray | np.generic | int | float):
        return Totals.may_be_copied(np.size(leaf))
    return ops.is_tensor(leaf) and Totals.may_be_copied(math.prod(leaf.shape)) and not ops.is_global(leaf)


def _values(ops: TensorOps, leaf: Any) -> np.ndarray:
    return np.array(ops.to_numpy(ops.operand(leaf)) if ops.is_tensor(leaf) else leaf)
