"""Giving single ops what DTensor needs to get them right, in eager and in traced code."""

import contextlib
import contextvars
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.experimental import dtensor

from distcore.backend import Region
from distcore_tensorflow import _private, _private_ops
from distcore_tensorflow.models.fallbacks import Fallbacks
from distcore_tensorflow.models.sharded_parameter import pin
from distcore_tensorflow.rows import draws
from distcore_tensorflow.rows.calls import WRITING
from distcore_tensorflow.rows.tags import rows_of
from distcore_tensorflow.sharded.layouts import is_dtensor, layout_of, mesh_of, noted
from distcore_tensorflow.tensors import linear_map

Results = list[tf.Tensor]
Rule = Callable[[str, list[Any], dict[str, Any], Any], Results]
"""Takes an op's type, inputs, attributes and name."""

_DRAWING = draws.STATEFUL | draws.STATELESS
_in_a_rule = contextvars.ContextVar("in_a_rule", default=False)


def guiding_ops(fallbacks: Fallbacks) -> contextlib.AbstractContextManager[None]:
    """Stand between TensorFlow's Python functions and the ops that DTensor refuses or gets wrong."""

    def apply(op: str, inputs: list[Any], attrs: dict[str, Any], name: Any) -> Results:
        rule = write if op.startswith(WRITING) else draw if op in _DRAWING else _RULES[op]
        token = _in_a_rule.set(True)
        try:
            return rule(op, _private_ops.convert_inputs(op, inputs), attrs, name)
        finally:
            _in_a_rule.reset(token)

    def write(op: str, inputs: list[Any], attrs: dict[str, Any], name: Any) -> Results:
        """Change an ordinary variable once, and not once from each of the process's devices."""
        return _private_ops.call_op(op, list(map(fallbacks.ordinary, inputs)), attrs, name)

    def draw(op: str, inputs: list[Any], attrs: dict[str, Any], name: Any) -> Results:
        with _private.stop_recording():
            return fallbacks.on_whole(
                lambda whole: _private_ops.call_op(op, whole, attrs, name), inputs, True
            )

    return _private_ops.intercepting(_needs_a_rule, apply)


def _needs_a_rule(op: str, arguments: Any) -> bool:
    if _in_a_rule.get():
        return False
    if not isinstance(arguments, tuple):  # It is being traced.
        return op in _RULES and not any(map(rows_of, arguments))
    if op.startswith(WRITING):
        has_rule = not _is_sharded(arguments[0])
    elif op in draws.STATELESS:  # The seeds of a sharded model's layers are sharded too.
        has_rule = not _is_sharded(arguments[draws.seed_place(op)])
    else:
        has_rule = op in _RULES or op in draws.STATEFUL
    return has_rule and any(map(_is_sharded, tf.nest.flatten(arguments)))


def _is_sharded(value: Any) -> bool:
    return isinstance(value, _private.EagerTensor) and is_dtensor(value)


def _along_whole_dims(op: str, inputs: list[Any], attrs: dict[str, Any], name: Any) -> Results:
    """Gather the dimensions that are padded or tiled. Rows stay split if they are not among them."""
    tensor, mesh, amounts = inputs[0], mesh_of(inputs[0]), tf.get_static_value(inputs[1])
    if mesh is None or amounts is None:
        return _private_ops.call_op(op, inputs, attrs, name)
    changed = amounts != 1 if op == "Tile" else amounts.any(-1)
    held = layout_of(tensor)
    # A layout can leave only one dimension as it is.
    kept = [dtensor.MATCH, *[dtensor.UNSHARDED] * (len(changed) - 1)] if held is None else held.sharding_specs
    may_be_split = [tensor.shape[dim] != 1 for dim in range(len(changed))] if op == "Tile" else changed
    if held is not None:
        may_be_split = [axis != dtensor.UNSHARDED for axis in kept]
    if not (changed & np.array(may_be_split, bool)).any():
        return _private_ops.call_op(op, inputs, attrs, name)
    axes = [dtensor.UNSHARDED if whole else axis for whole, axis in zip(changed, kept, strict=True)]

    def hold(value: tf.Tensor) -> tf.Tensor:
        return noted(dtensor.relayout(value, dtensor.Layout(axes, mesh)), None, mesh)

    fence = functools.partial(linear_map, hold, hold)
    return list(map(fence, _private_ops.call_op(op, [fence(tensor), *inputs[1:]], attrs, name)))


def _scatter(op: str, inputs: list[Any], attrs: dict[str, Any], name: Any) -> Results:
    """DTensor's own `ScatterNd` takes an index into the whole result for one into each shard."""
    indices, updates, shape = inputs
    if not updates.dtype.is_numeric or Region.is_entered():
        return _private_ops.call_op(op, inputs, attrs, name)
    return [tf.tensor_scatter_nd_add(tf.zeros(shape, updates.dtype), indices, updates, name)]


def _where(op: str, inputs: list[Any], attrs: dict[str, Any], name: Any) -> Results:
    """DTensor would give each device the positions within its own shard."""
    (condition,), mesh = inputs, mesh_of(inputs[0])
    if mesh is None or condition.shape.rank is None:
        # It may be split all the same. DTensor has no rule for reversing, and so gathers.
        return _private_ops.call_op(op, [tf.reverse(condition, tf.zeros(0, tf.int32))], attrs, name)
    whole = dtensor.relayout(condition, dtensor.Layout.replicated(mesh, condition.shape.rank))
    return [pin(_private_ops.call_op(op, [whole], attrs, name)[0], dtensor.Layout.replicated(mesh, 2))]


def _matmul(op: str, inputs: list[Any], attrs: dict[str, Any], name: Any) -> Results:
    """DTensor cannot multiply rows by rows, unless the transposition is an op of its own."""
    left, right = inputs
    mine, theirs = layout_of(left), layout_of(right)
    is_apart = theirs is not None and (mine is None or mine.sharding_specs[0] != theirs.sharding_specs[0])
    is_whole = mesh_of(right) is None or (theirs is not None and theirs.is_fully_replicated())
    if attrs.get("transpose_b") and not (is_apart or is_whole):
        inputs, attrs = [left, tf.transpose(right)], attrs | {"transpose_b": False}
    return _private_ops.call_op(op, inputs, attrs, name)


def _element_shape(op: str, inputs: list[Any], attrs: dict[str, Any], name: Any) -> Results:
    """The gradient of a recurrent layer's input makes a list, whose shape DTensor has to know."""
    shape = _private.shape_behind(inputs[0])
    if not shape.is_fully_defined():
        return _private_ops.call_op(op, inputs, attrs, name)
    return [tf.constant(shape.as_list(), attrs["shape_type"], [shape.rank])]


_RULES: dict[str, Rule] = {
    **dict.fromkeys(("Pad", "PadV2", "Tile"), _along_whole_dims),
    "Where": _where,
    "ScatterNd": _scatter,
    "MatMul": _matmul,
    "TensorListElementShape": _element_shape,
}
