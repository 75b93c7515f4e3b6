"""Mapping a function over the rows of a batch, which each rank can do for its own."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from distcore_tensorflow import patches
from distcore_tensorflow.rows.comm import BatchComm
from distcore_tensorflow.rows.tags import Mark, Mode, NotByRow, plain, retagged, rows_of, state


@contextlib.contextmanager
def mapping_by_row(comm: Callable[[], BatchComm]) -> Iterator[None]:
    """Run `tf.map_fn` and `tf.vectorized_map` on this rank's rows, if the function keeps to its row."""

    def apply(original: Callable[..., Any], fn: Any, elems: Any, *args: Any, **kwargs: Any) -> Any:
        leaves = tf.nest.flatten(elems)
        rows = next(filter(None, map(rows_of, leaves)), None)
        if rows is None or state.mode is not Mode.GLOBAL or state.within_a_row:
            return original(fn, elems, *args, **kwargs)
        if rows.dim == 0 and all(isinstance(leaf, tf.Tensor) and leaf.shape[0] != 1 for leaf in leaves):
            with plain():
                own = tf.nest.map_structure(lambda leaf: retagged(comm().cut(leaf, rows), Mark.OWN), elems)
            scope = tf.compat.v1.get_variable_scope()
            caching, state.within_a_row = scope.caching_device, True
            try:
                results = original(fn, own, *args, **kwargs)
            except NotByRow:
                if scope.caching_device is not caching:  # map_fn restores it only if it returns.
                    scope.set_caching_device(caching)
            else:
                if all(isinstance(result, tf.Tensor) for result in tf.nest.flatten(results)):
                    return tf.nest.map_structure(lambda result: retagged(result, rows), results)
            finally:
                state.within_a_row = False
        with plain():
            whole = tf.nest.map_structure(comm().whole, elems)
        return original(fn, whole, *args, **kwargs)

    with patches.MAP_FN.wrapping(apply), patches.VECTORIZED_MAP.wrapping(apply):
        yield
