"""Sending each op whose inputs have tags to its rule."""

import contextlib
from typing import Any

import tensorflow as tf

from distcore_tensorflow import _private, _private_ops
from distcore_tensorflow.rows import arithmetic, draws, lists, shaping  # noqa: F401
from distcore_tensorflow.rows.calls import RULES, WRITING, Call, NeedsWhole, Results
from distcore_tensorflow.rows.comm import current
from distcore_tensorflow.rows.tags import (
    RANDOM,
    Mark,
    Mode,
    NotByRow,
    Padded,
    Rows,
    joined,
    plain,
    rows_of,
    state,
    tag_of,
    tagged,
)
from distcore_tensorflow.sharded.layouts import is_dtensor, mesh_of

_RANDOM_OPS = frozenset([*draws.STATEFUL, draws.GENERATOR])
_ALWAYS = _RANDOM_OPS | frozenset(lists.MAKING)
_REARRANGING = frozenset(("ConcatV2", "GatherV2", "ReverseV2", "Roll", "Split", "SplitV", "Tile"))
"""Ops whose results are rows again, so that the work on them can be shared again."""


def intercepting() -> contextlib.AbstractContextManager[None]:
    """Return the scope in which ops go to their rules."""

    def is_ours(op: str, inputs: Any) -> bool:
        if state.mode is Mode.GLOBAL:
            return op in _ALWAYS or _has_tag(inputs)
        return state.mode is Mode.PER_RANK and op in _RANDOM_OPS

    def apply(op: str, inputs: list[Any], attrs: dict[str, Any], name: Any) -> Results:
        call = Call(current(), op, _private_ops.convert_inputs(op, inputs), attrs, name)
        with plain():
            return _apply(call)

    return _private_ops.intercepting(is_ours, apply)


def _has_tag(values: Any) -> bool:
    for value in values:
        if isinstance(value, tf.Tensor):
            if value.distcore_tag is not None:
                return True
        elif isinstance(value, list | tuple) and _has_tag(value):
            return True
    return False


def _apply(call: Call) -> Results:
    if call.op == draws.GENERATOR:
        return draws.seeds_of_generator(call)
    if call.op in lists.MAKING:
        return lists.make(call)
    if draws.is_draw(call):
        return draws.draw(call)
    tensors = [tensor for value in call.inputs for tensor in (value if isinstance(value, list) else [value])]
    tags = list(map(tag_of, tensors))
    rows = next((tag for tag in tags if isinstance(tag, Rows)), None)
    if state.within_a_row and (rows or (Mark.OWN in tags and call.op.startswith(WRITING))):
        raise NotByRow
    if call.op == "IdentityN":
        return list(map(tagged, call.run(call.inputs, None), tags))
    if rows is None:
        return _apply_to_whole(call, tensors, tags)
    if call.op in RULES and not (tf.executing_eagerly() and any(map(mesh_of, tensors))):
        with contextlib.suppress(NeedsWhole):
            return RULES[call.op](call)
    results = call.run_whole_but({}, None if any(map(mesh_of, tensors)) else Mark.TOTAL)
    if call.op in _REARRANGING:
        rank = next(filter(rows_of, tensors)).shape.rank
        return [call.comm.cut(t, rows) if _has_rows(t, rows, rank) else t for t in results]
    return results


def _apply_to_whole(call: Call, tensors: list[tf.Tensor], tags: list[Any]) -> Results:
    if None in tags and Mark.TOTAL in tags and _private.is_watched(tensors):  # It is part of a loss.
        for tensor in (tensor for tensor in tensors if tag_of(tensor) is None):
            call.comm.constants.note(tensor)
    if any(tag in RANDOM for tag in tags):
        changes_a_replica = call.op.startswith(WRITING) and call.comm.is_replica(tensors[0])
        if tf.executing_eagerly() and any(map(is_dtensor, tensors)):
            agreed = tf.nest.map_structure(call.comm.whole, call.inputs)
            return _keeping_padding(call.run(agreed, None), tags)
        if changes_a_replica or (Mark.TOTAL in tags and Mark.OWN not in tags):
            return call.run_whole_but({}, Mark.TOTAL)
        if (results := draws.run_on_both_draws(call, joined(tags))) is not None:
            return results
    return _keeping_padding(call.run(call.inputs, joined(tags)), tags)


def _keeping_padding(results: Results, tags: list[Any]) -> Results:
    padded = next((tag for tag in tags if isinstance(tag, Padded)), None)
    for result in results:
        if padded and result.shape.rank and result.shape[0] and result.shape[0] % len(padded.real) == 0:
            tagged(result, padded)
    return results


def _has_rows(tensor: tf.Tensor, rows: Rows, rank: int | None) -> bool:
    size = tensor.shape[rows.dim] if tensor.shape.rank == rank and mesh_of(tensor) is None else None
    return size is not None and size > 0 and rows.divides(size)
