"""Carrying tags through traced branches, loops and maps. All ranks take the same way through them."""

import contextlib
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from distcore.backend import Patch
from distcore_tensorflow import patches
from distcore_tensorflow.rows.comm import current
from distcore_tensorflow.rows.functions import leaves_of
from distcore_tensorflow.rows.tags import (
    RANDOM,
    Mark,
    Mode,
    NotByRow,
    Rows,
    Tag,
    in_mode,
    joined,
    plain,
    retagged,
    rows_of,
    state,
    tag_of,
    tagged,
    tracing_a_step,
)


class _Retrace(Exception):
    """A loop's body gives rows or draws for a variable that did not start as such."""


def _conformed(tree: Any, tags: list[Tag]) -> Any:
    leaves = leaves_of(tree)
    if len(leaves) != len(tags) or not any(isinstance(tag, Rows) for tag in (*tags, *map(tag_of, leaves))):
        return tree
    conformed = [
        None if leaf is None else current().conformed(leaf, tag)
        for leaf, tag in zip(leaves, tags, strict=True)
    ]
    return tf.nest.pack_sequence_as(tree, conformed, expand_composites=True)


def _decided(choice: Any) -> Any:
    """A condition without a tag may differ between ranks on purpose."""
    return current().whole(choice) if tag_of(choice) and tracing_a_step() else choice


def _merged(first: Tag, second: Tag) -> Tag:
    """Return the tag of what is either of two values, once the second has been made to conform."""
    if first is Mark.EMPTY:
        return second
    return (
        first
        if isinstance(first, Rows)
        else joined([first, Mark.TOTAL if isinstance(second, Rows) else second])
    )


def _branch(choice: Any, branches: list[Any], build: Callable[[Any, list[Any]], Any]) -> Any:
    tags: list[Tag] = []

    def followed(branch: Callable[[], Any]) -> Callable[[], Any]:
        def run() -> Any:
            with in_mode(Mode.GLOBAL):
                results = branch()
            found = list(map(tag_of, leaves_of(results)))
            tags[:] = map(_merged, tags, found) if tags else found
            return _conformed(results, tags)

        return run

    with plain():
        choice = _decided(choice)
        results = build(choice, list(map(followed, branches)))
    for leaf, tag in zip(leaves_of(results), tags, strict=False):
        tagged(leaf, tag if isinstance(tag, Rows) or tag is Mark.EMPTY else joined([tag, tag_of(choice)]))
    return results


def _loop(original: Callable[..., Any], cond: Any, body: Any, loop_vars: Any, **options: Any) -> Any:
    if state.mode is not Mode.GLOBAL:
        return original(cond, body, loop_vars, **options)
    tags = list(map(tag_of, leaves_of(loop_vars)))
    last: list[Tag] = []

    def entered(function: Callable[..., Any], variables: Any) -> Any:
        list(map(tagged, leaves_of(variables), tags))
        with in_mode(Mode.GLOBAL):
            return function(*variables)

    def step(*variables: Any) -> Any:
        results = entered(body, variables)
        last[:] = map(tag_of, leaves_of(results))
        needed = [
            new
            if not isinstance(old, Rows) and (isinstance(new, Rows) or (new in RANDOM and old not in RANDOM))
            else old
            for old, new in zip(tags, last, strict=False)
        ]
        if len(needed) == len(tags) and needed != tags:
            tags[:] = needed
            raise _Retrace
        return _conformed(results, tags)

    invariants = options.pop("shape_invariants", None)
    with plain():
        while True:
            with contextlib.suppress(_Retrace):
                results = original(
                    lambda *variables: _decided(entered(cond, variables)),
                    step,
                    _conformed(loop_vars, tags),
                    shape_invariants=_own_invariants(invariants, tags),
                    **options,
                )
                break
    list(map(tagged, leaves_of(results), map(_merged, tags, last)))
    return results


def _own_invariants(invariants: Any, tags: list[Tag]) -> Any:
    shapes = tf.nest.flatten(invariants)
    if invariants is None or len(shapes) != len(tags):
        return invariants
    for index, (shape, tag) in enumerate(zip(shapes, tags, strict=True)):
        if isinstance(tag, Rows) and isinstance(shape, tf.TensorShape):
            shapes[index] = tag.own_shape(shape)
        elif isinstance(tag, Rows) and isinstance(shape, tf.TensorSpec):
            shapes[index] = tf.TensorSpec(tag.own_shape(shape.shape), shape.dtype)
    return tf.nest.pack_sequence_as(invariants, shapes)


def _trace_cond(
    original: Callable[..., Any], pred: Any, true_fn: Any, false_fn: Any, name: Any = "cond"
) -> Any:
    if state.mode is not Mode.GLOBAL:
        return original(pred, true_fn, false_fn, name)
    return _branch(pred, [true_fn, false_fn], lambda pred, both: original(pred, *both, name))


def _trace_case(original: Callable[..., Any], index: Any, branches: Any, *args: Any, **kwargs: Any) -> Any:
    if state.mode is not Mode.GLOBAL:
        return original(index, branches, *args, **kwargs)
    return _branch(index, branches, lambda *chosen: original(*chosen, *args, **kwargs))


def _map_by_row(original: Callable[..., Any], fn: Any, elems: Any, *args: Any, **kwargs: Any) -> Any:
    """Run `tf.map_fn` or `tf.vectorized_map` on this rank's rows, if the function keeps to its row."""
    leaves = tf.nest.flatten(elems)
    rows = next(filter(None, map(rows_of, leaves)), None)
    if rows is None or state.mode is not Mode.GLOBAL or state.within_a_row:
        return original(fn, elems, *args, **kwargs)
    if rows.dim == 0 and all(isinstance(leaf, tf.Tensor) and leaf.shape[0] != 1 for leaf in leaves):
        with plain():
            own = tf.nest.map_structure(lambda leaf: retagged(current().cut(leaf, rows), Mark.OWN), elems)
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
        whole = tf.nest.map_structure(current().whole, elems)
    return original(fn, whole, *args, **kwargs)


WRAPPERS: dict[Patch, Any] = {
    patches.TRACING_A_COND: _trace_cond,
    patches.TRACING_A_CASE: _trace_case,
    patches.TRACING_A_LOOP: _loop,
    patches.MAP_FN: _map_by_row,
    patches.VECTORIZED_MAP: _map_by_row,
}
