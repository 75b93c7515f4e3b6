"""Carrying tags through traced branches and loops. All ranks take the same way through them."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from distcore_tensorflow import patches
from distcore_tensorflow.rows.comm import BatchComm
from distcore_tensorflow.rows.functions import leaves_of
from distcore_tensorflow.rows.tags import (
    RANDOM,
    Mark,
    Mode,
    Rows,
    Tag,
    in_mode,
    joined,
    plain,
    state,
    tag_of,
    tagged,
    tracing_a_step,
)


class _Retrace(Exception):
    """A loop's body gives rows or draws for a variable that did not start as such."""


def _conformed(comm: BatchComm, tree: Any, tags: list[Tag]) -> Any:
    leaves = leaves_of(tree)
    if len(leaves) != len(tags) or not any(isinstance(tag, Rows) for tag in (*tags, *map(tag_of, leaves))):
        return tree
    conformed = [
        None if leaf is None else comm.conformed(leaf, tag) for leaf, tag in zip(leaves, tags, strict=True)
    ]
    return tf.nest.pack_sequence_as(tree, conformed, expand_composites=True)


def _decided(comm: BatchComm, choice: Any) -> Any:
    """A condition without a tag may differ between ranks on purpose."""
    return comm.whole(choice) if tag_of(choice) and tracing_a_step() else choice


def _merged(first: Tag, second: Tag) -> Tag:
    """Return the tag of what is either of two values, once the second has been made to conform."""
    if first is Mark.EMPTY:
        return second
    return (
        first
        if isinstance(first, Rows)
        else joined([first, Mark.TOTAL if isinstance(second, Rows) else second])
    )


def _branch(comm: BatchComm, choice: Any, branches: list[Any], build: Callable[[Any, list[Any]], Any]) -> Any:
    tags: list[Tag] = []

    def followed(branch: Callable[[], Any]) -> Callable[[], Any]:
        def run() -> Any:
            with in_mode(Mode.GLOBAL):
                results = branch()
            found = list(map(tag_of, leaves_of(results)))
            tags[:] = map(_merged, tags, found) if tags else found
            return _conformed(comm, results, tags)

        return run

    with plain():
        choice = _decided(comm, choice)
        results = build(choice, list(map(followed, branches)))
    for leaf, tag in zip(leaves_of(results), tags, strict=False):
        tagged(leaf, tag if isinstance(tag, Rows) or tag is Mark.EMPTY else joined([tag, tag_of(choice)]))
    return results


def _loop(
    comm: BatchComm, original: Callable[..., Any], cond: Any, body: Any, loop_vars: Any, **options: Any
) -> Any:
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
        return _conformed(comm, results, tags)

    invariants = options.pop("shape_invariants", None)
    with plain():
        while True:
            with contextlib.suppress(_Retrace):
                results = original(
                    lambda *variables: _decided(comm, entered(cond, variables)),
                    step,
                    _conformed(comm, loop_vars, tags),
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


@contextlib.contextmanager
def through_control_flow(comm: Callable[[], BatchComm]) -> Iterator[None]:
    """Follow the tags in `tf.cond`, `tf.switch_case` and `tf.while_loop`."""

    def cond(original: Callable[..., Any], pred: Any, true_fn: Any, false_fn: Any, name: Any = "cond") -> Any:
        if state.mode is not Mode.GLOBAL:
            return original(pred, true_fn, false_fn, name)
        return _branch(comm(), pred, [true_fn, false_fn], lambda pred, both: original(pred, *both, name))

    def case(original: Callable[..., Any], index: Any, branches: Any, *args: Any, **kwargs: Any) -> Any:
        if state.mode is not Mode.GLOBAL:
            return original(index, branches, *args, **kwargs)
        return _branch(comm(), index, branches, lambda *chosen: original(*chosen, *args, **kwargs))

    def loop(original: Callable[..., Any], *args: Any, **options: Any) -> Any:
        if state.mode is not Mode.GLOBAL:
            return original(*args, **options)
        return _loop(comm(), original, *args, **options)

    with (
        patches.TRACING_A_COND.wrapping(cond),
        patches.TRACING_A_CASE.wrapping(case),
        patches.TRACING_A_LOOP.wrapping(loop),
    ):
        yield
