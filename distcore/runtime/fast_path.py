"""A fast path for the most common collective, which skips the layers that it does not need.

That is an eager all-reduce among all ranks, through shared memory, of plain tensors of one dtype that need
no gradient. The other ranks see the same call and the same bytes as by the general route, so each rank
chooses for itself.
"""

import functools
from typing import Any

import numpy as np

from distcore.allreduce import Reduction
from distcore.allreduce.reduction import OPS, result_dtype
from distcore.backend import Network
from distcore.collectives.operands import are_disjoint
from distcore.control.checks import Call
from distcore.control.checks.calls import SHARED
from distcore.control.checks.description import LEAF, Description, Outline, describe, outline_of
from distcore.errors import ArgumentError
from distcore.runtime.sharded.scope import current_scope
from distcore.tensors import nest
from distcore.tensors.dtypes import ITEM_SIZES

_NAME = "all_reduce"


class FastPath:
    """Runs eligible all-reduces directly on the job's shared-memory channel."""

    def __init__(self, network: Network) -> None:
        self._ops = network.ops
        self._checker = network.checker()
        self._channel = network.channel()

    def all_reduce(self, tree: Any, op: str, inplace: bool) -> Any:
        """Return the result, or None before doing anything if the call needs the general route."""
        ops, checker, channel = self._ops, self._checker, self._channel
        if channel is None or checker is None:
            return None
        if type(op) is not str or checker.lanes.current.call or current_scope() or ops.is_tracing():
            return None
        try:
            tensors, rebuild = nest.flatten(ops, tree)
        except ArgumentError:
            return None
        views, kinds = [], []
        for tensor in tensors:
            if (view := ops.plain_view(tensor)) is None or ops.tracked(tensor, inplace) is not None:
                return None
            views.append(view)
            kinds.append((view.shape, view.dtype))
        outline = LEAF if tensors and tensors[0] is tree else outline_of(ops, tree)
        if (described := _describe(op, outline, tuple(kinds))) is None:
            return None
        if inplace and len(tensors) > 1 and not are_disjoint(map(ops.writable_range, tensors)):
            return None
        description, dtype = described
        with Call(checker, _NAME, traced=False) as call:
            call.adopt(description)
            call.settle(SHARED)
            results = ops.on_views(
                lambda inputs, outputs: channel.all_reduce(inputs, outputs, dtype, op),
                tensors,
                views,
                overwrite=inplace,
            )
        return rebuild(list(map(ops.write, tensors, results)) if inplace else results)


@functools.lru_cache(maxsize=256)
def _describe(
    op: str, outline: Outline, kinds: tuple[tuple[tuple[int, ...], np.dtype[Any]], ...]
) -> tuple[Description, str] | None:
    """Return the call and its dtype, if one run of the kernel on the values as they are does it."""
    dtypes = {dtype.name for _, dtype in kinds}
    if op not in OPS or len(dtypes) != 1:
        return None
    (name,) = dtypes
    if name not in ITEM_SIZES or result_dtype(name, op) != name or any(0 in shape for shape, _ in kinds):
        return None
    return describe(_NAME, Reduction(op).options, outline, tuple((shape, name) for shape, _ in kinds)), name
