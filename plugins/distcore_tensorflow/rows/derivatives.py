"""Gradients of what was computed on a batch, as one device would have them."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from distcore.backend import Patch
from distcore_tensorflow import _private, patches
from distcore_tensorflow.rows.comm import BatchComm, current
from distcore_tensorflow.rows.functions import leaves_of
from distcore_tensorflow.rows.tags import (
    Mark,
    Mode,
    Rows,
    in_mode,
    is_collective,
    plain,
    rows_of,
    seen_tag,
    state,
    tag_of,
    tagged,
)
from distcore_tensorflow.tensors import dense

_OWN_MODULES = ("tensorflow.", "distcore.", "distcore_tensorflow.")


def comes_from_a_batch(target: Any) -> bool:
    """Whether all ranks have computed a target together."""
    return any(is_collective(seen_tag(leaf)) for leaf in leaves_of(target))


def seeds_for(comm: BatchComm, targets: Sequence[Any], given: Sequence[Any]) -> list[Any]:
    """Return this rank's output gradient for each target, given one device's, or None for ones."""
    seeds = []
    for target, seed in zip(targets, given, strict=True):
        if (rows := rows_of(target)) is None:
            seeds.append(tf.ones_like(target) if seed is None else comm.whole(seed))
        elif seed is None:
            seeds.append(tf.ones_like(target) * comm.peers.size)
        else:
            seed = tf.convert_to_tensor(seed, target.dtype)
            seed = comm.cut(seed, rows, target.shape[rows.dim]) if seed.shape.rank else seed
            seeds.append(seed * comm.peers.size)
    return seeds


def of_rows(comm: BatchComm, gradient: Any, rows: Any) -> Any:
    """Return one device's gradient for a split tensor, from this rank's, which is scaled by the ranks."""
    return None if gradient is None else tagged(dense(gradient) / comm.peers.size, rows)


def _as_on_one_device(comm: BatchComm, backward: Any, sources: list[Any], results: list[Any]) -> Any:
    """Have the program's own gradient function see the gradients of one device, and give such."""
    size, of_sources, of_results = comm.peers.size, list(map(tag_of, sources)), list(map(tag_of, results))

    def arriving(cotangent: Any, tag: Any) -> Any:
        if cotangent is None or not is_collective(tag) or not cotangent.dtype.is_floating:
            return cotangent
        return of_rows(comm, cotangent, tag) if isinstance(tag, Rows) else comm.total(dense(cotangent) / size)

    def leaving(gradient: Any, tag: Any) -> Any:
        if gradient is None or not isinstance(tag, Rows):
            return comm.whole(gradient)
        return comm.cut(dense(gradient), tag) * size

    def wrapper(*cotangents: Any, **kwargs: Any) -> Any:
        with plain():
            cotangents = tuple(map(arriving, cotangents, of_results))
        with in_mode(Mode.GLOBAL):
            found = backward(*cotangents, **kwargs)
        with plain():
            flat = tf.nest.flatten(found)
            tags = [*of_sources, *[None] * len(flat)]
            return tf.nest.pack_sequence_as(found, list(map(leaving, flat, tags)))

    return _private.decorating(backward, wrapper)


def _recomputing(backward: Any) -> Any:
    """Have the tape that `tf.recompute_grad` starts run the program's code as the first time."""

    def wrapper(*cotangents: Any, variables: Any = None) -> Any:
        before, state.recomputing = state.recomputing, True
        try:
            return backward(*cotangents, variables=variables)
        finally:
            state.recomputing = before

    return wrapper


def _with_custom_gradient(original: Callable[..., Any], function: Any, args: Any, kwargs: Any) -> Any:
    """Carry tags through `tf.custom_gradient`."""
    if state.mode is not Mode.GLOBAL:
        with in_mode(state.mode):
            return original(function, args, kwargs)
    tags: list[Any] = []

    def forward(*args: Any, **kwargs: Any) -> Any:
        with in_mode(Mode.GLOBAL):
            result, backward = function(*args, **kwargs)
        tags.extend(map(tag_of, results := leaves_of(result)))
        if _private.is_recomputation(function):
            return result, _recomputing(backward)
        is_own = (getattr(function, "__module__", None) or "").startswith(_OWN_MODULES)
        if is_own or not any(map(is_collective, tags)):
            return result, backward
        return result, _as_on_one_device(current(), backward, leaves_of(args), results)

    with plain():
        result = original(_private.decorating(function, forward), args, kwargs)
    list(map(tagged, leaves_of(result), tags))
    return result


def _start_tape(original: Callable[..., Any], tape: tf.GradientTape) -> None:
    original(tape)
    if state.recomputing and state.mode is Mode.PLAIN:
        tape.distcore_scope = in_mode(Mode.GLOBAL)
        tape.distcore_scope.__enter__()


def _stop_tape(original: Callable[..., Any], tape: tf.GradientTape) -> None:
    if (scope := vars(tape).pop("distcore_scope", None)) is not None:
        scope.__exit__()
    original(tape)


def _forward_mode(original: Callable[..., Any], accumulator: Any, primals: Any, **options: Any) -> Any:
    if comes_from_a_batch(primals):
        current().refuse("Forward-mode derivatives of a sharded batch are not supported.")
    return original(accumulator, primals, **options)


def as_total(gradient: Any) -> Any:
    """Mark an averaged gradient as the whole batch's."""
    if isinstance(gradient, tf.IndexedSlices):
        tagged(gradient.values, Mark.TOTAL)
    return tagged(gradient, Mark.TOTAL)


WRAPPERS: dict[Patch, Any] = {
    **dict.fromkeys(patches.CUSTOM_GRADIENTS, _with_custom_gradient),
    patches.STARTING_A_TAPE: _start_tape,
    patches.STOPPING_A_TAPE: _stop_tape,
    patches.FORWARD_MODE: _forward_mode,
}
