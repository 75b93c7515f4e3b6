"""Letting DTensor compile any op in per-device code."""

import contextlib
import os
import weakref

import tensorflow as tf

from distcore_tensorflow import _private, patches

_ops_seen: weakref.WeakKeyDictionary[tf.Graph, int] = weakref.WeakKeyDictionary()


def allow_ops() -> None:
    """Let DTensor run as they are those ops of the current graph for which it has no rule."""
    graph = tf.compat.v1.get_default_graph()
    ops = graph.get_operations()
    kinds = {op.type for op in ops[_ops_seen.get(graph, 0) :]}
    _ops_seen[graph] = len(ops)
    for kind in kinds | _private.ops_in_functions(graph):
        _allow_op(kind)


def allow_stateless_ops() -> None:
    """Do the same for every op whose results depend on its inputs alone.

    This adds hundreds of variables, so call it before the server's threads start: C's `getenv` can crash
    while another thread grows the environment.
    """
    for kind in _private.stateless_ops():
        _allow_op(kind)


def _allow_op(kind: str) -> None:
    """Let DTensor run a type of op on whole inputs, if it has no rule for it."""
    os.environ.setdefault(f"DTENSOR_ENABLE_REPLICATED_SPMD_AS_DEFAULT_TF.{kind.upper()}", "1")


def running_synchronously() -> contextlib.AbstractContextManager[None]:
    """Return a scope in which DTensor starts so that a call returns when it is done.

    Run asynchronously, it races with Python for ordinary variables, and an error surfaces in
    some later op and cancels all that follow.
    """
    return patches.STARTING_DTENSOR.wrapping(lambda original, is_async: original(is_async=False))
