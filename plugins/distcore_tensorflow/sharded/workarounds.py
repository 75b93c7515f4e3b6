"""Letting DTensor compile any op in per-device code."""

import contextlib
import os
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from distcore_tensorflow import _private, patches
from distcore_tensorflow.sharded.layouts import is_dtensor

_ops_seen: weakref.WeakKeyDictionary[tf.Graph, int] = weakref.WeakKeyDictionary()


def allow_ops() -> None:
    """Let DTensor run as they are those ops of the current graph for which it has no rule."""
    graph = tf.compat.v1.get_default_graph()
    ops = graph.get_operations()
    kinds = {op.type for op in ops[_ops_seen.get(graph, 0) :]}
    _ops_seen[graph] = len(ops)
    for kind in kinds | _private.ops_in_functions(graph):
        allow_op(kind)


def allow_op(kind: str) -> None:
    """Let DTensor run a type of op on whole inputs, if it has no rule for it."""
    os.environ[f"DTENSOR_ENABLE_REPLICATED_SPMD_AS_DEFAULT_TF.{kind.upper()}"] = "1"


@contextlib.contextmanager
def wrapping_ops(**wrappers: Callable[..., Any]) -> Iterator[None]:
    """Route ops, by their Python names, through functions that take the original op first."""
    with contextlib.ExitStack() as stack:
        for name, wrapper in wrappers.items():
            stack.enter_context(patches.DTENSOR_OPS[name].wrapping(wrapper))
        yield


def avoiding_crashes() -> contextlib.AbstractContextManager[None]:
    """Return a scope that rewrites the uses of `tf.where` and of indexing that DTensor gets wrong."""
    return wrapping_ops(select_v2=_select, strided_slice=_strided_slice)


def running_synchronously() -> contextlib.AbstractContextManager[None]:
    """Return a scope in which DTensor starts so that a call returns when it is done.

    Run asynchronously, it races with Python for ordinary variables, and an error surfaces in
    some later op and cancels all that follow.
    """
    return patches.STARTING_DTENSOR.wrapping(lambda original, is_async: original(is_async=False))


def _select(original: Callable[..., Any], condition: Any, t: Any, e: Any, name: str | None = None) -> Any:
    """Give the condition of `tf.where` as many dimensions as the branches have."""
    condition = tf.convert_to_tensor(condition)
    ranks = [tf.convert_to_tensor(operand).shape.rank for operand in (condition, t, e)]
    if None not in ranks:
        for _ in range(max(ranks) - ranks[0]):
            condition = tf.expand_dims(condition, 0)
    try:
        return original(condition, t, e, name)
    except UnboundLocalError:  # On its way to a retry, the op's wrapper loses `e` to an `except ... as e`.
        return _private.select_by_slow_path(condition, t, e, name)


def _strided_slice(original: Callable[..., Any], input: Any, begin: Any, **options: Any) -> Any:
    """Add the dimensions of an index such as ``x[None]`` and reverse those of ``x[::-1]``, then slice."""
    tensor, begin = tf.convert_to_tensor(input), tf.convert_to_tensor(begin)
    new, entries = options["new_axis_mask"], begin.shape.num_elements()
    if new and entries is not None and tensor.shape.rank is not None:
        skipped = tensor.shape.rank + new.bit_count() - entries
        for i in range(entries):
            if new >> i & 1:
                tensor = tf.expand_dims(tensor, i + (skipped if options["ellipsis_mask"] % (1 << i) else 0))
        options.update(
            new_axis_mask=0, begin_mask=options["begin_mask"] | new, end_mask=options["end_mask"] | new
        )
    strides = tf.get_static_value(tf.convert_to_tensor(options["strides"]))
    if strides is not None and (strides < 0).any() and (tf.is_symbolic_tensor(tensor) or is_dtensor(tensor)):
        # DTensor would reverse each shard where it is. Index i of a dimension is -1 - i of its reverse.
        ellipsis, backwards = options["ellipsis_mask"], np.flatnonzero(strides < 0).tolist()
        tensor = tf.reverse(tensor, [i - len(strides) if ellipsis % (1 << i) else i for i in backwards])
        begin, options["end"] = (_mirrored(each, strides < 0) for each in (begin, options["end"]))
        options["strides"] = tf.constant(abs(strides))
    return original(tensor, begin, **options)


def _mirrored(indices: Any, where: np.ndarray) -> tf.Tensor:
    indices = tf.convert_to_tensor(indices)
    known = tf.get_static_value(indices)
    if known is None:
        return tf.stack([-1 - indices[i] if is_back else indices[i] for i, is_back in enumerate(where)])
    return tf.constant(np.where(where, -1 - known, known), indices.dtype)
