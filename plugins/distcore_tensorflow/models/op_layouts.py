"""Giving single ops what DTensor needs to get them right, in eager and in traced code."""

import contextlib
import contextvars
import functools
import itertools
import string
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from tensorflow.experimental import dtensor

from distcore.backend import Region, Training
from distcore.sharding import ShardingSpec
from distcore_keras import storage
from distcore_tensorflow import _private, _private_ops, _private_variables
from distcore_tensorflow.models.fallbacks import Fallbacks
from distcore_tensorflow.models.sharded_parameter import pin
from distcore_tensorflow.rows import draws
from distcore_tensorflow.rows.calls import WRITING
from distcore_tensorflow.rows.tags import rows_of
from distcore_tensorflow.sharded.layouts import is_dtensor, layout_of, mesh_of, noted
from distcore_tensorflow.sharded.placing import Placer
from distcore_tensorflow.tensors import linear_map

Results = list[tf.Tensor]
_WINDOW_OPS = ("AvgPool", "AvgPool3D", "Conv2D", "Conv3D", "DepthwiseConv2dNative", "MaxPool", "MaxPool3D")
_in_a_rule = contextvars.ContextVar("in_a_rule", default=False)


class Op(NamedTuple):
    """One application of an op."""

    type: str
    inputs: list[Any]
    attrs: dict[str, Any]
    name: Any

    def run(self, inputs: list[Any] | None = None, **changed: Any) -> Results:
        """Apply it, perhaps to other inputs or with other attributes."""
        return _private_ops.call_op(self.type, inputs or self.inputs, self.attrs | changed, self.name)


Rule = Callable[[Op], Results]


def guiding_ops(fallbacks: Fallbacks, more_rules: dict[str, Rule]) -> contextlib.AbstractContextManager[None]:
    """Stand between TensorFlow's Python functions and the ops that DTensor refuses or gets wrong."""
    rules = _RULES | more_rules

    def apply(op: str, inputs: list[Any], attrs: dict[str, Any], name: Any) -> Results:
        rule = write if op.startswith(WRITING) else draw if op in draws.DRAWING else rules[op]
        token = _in_a_rule.set(True)
        try:
            return rule(Op(op, _private_ops.convert_inputs(op, inputs), attrs, name))
        finally:
            _in_a_rule.reset(token)

    def write(op: Op) -> Results:
        """Change an ordinary variable once, and not once from each of the process's devices."""
        return op.run(list(map(fallbacks.ordinary, op.inputs)))

    def draw(op: Op) -> Results:
        with _private.stop_recording():
            return fallbacks.on_whole(op.run, op.inputs, is_random=True)

    return _private_ops.intercepting(functools.partial(_needs_a_rule, rules), apply)


def window_rules(training: Training, placer: Placer) -> dict[str, Rule]:
    """Keep a later layer's split from spreading into the ops whose input may be split only by rows."""

    def fenced(tensor: tf.Tensor) -> tf.Tensor:
        if (mesh := _automatic_mesh(tensor)) is None:
            return tensor
        grid, rows = placer.grid_of(mesh), training.rows
        if rows is None or rows.mesh != grid.mesh or tensor.shape[0] % rows.parts(0):
            rows = ShardingSpec.replicated(grid.mesh)
        hold = functools.partial(pin, layout=grid.layout(rows, tensor.shape.rank))
        return linear_map(hold, hold, tensor)

    def by_rows(op: Op) -> Results:
        return list(map(fenced, op.run([fenced(op.inputs[0]), *op.inputs[1:]])))

    return dict.fromkeys(_WINDOW_OPS, by_rows)


def _needs_a_rule(rules: dict[str, Rule], op: str, arguments: Any) -> bool:
    if _in_a_rule.get():
        return False
    if not isinstance(arguments, tuple):  # It is being traced.
        return op in rules and not any(map(rows_of, arguments))
    if op.startswith(WRITING):
        has_rule = not _is_sharded(arguments[0])
    elif op in draws.STATELESS:  # The seeds of a sharded model's layers are sharded too.
        has_rule = not _is_sharded(arguments[draws.seed_place(op)])
    else:
        has_rule = op in rules or op in draws.STATEFUL
    return has_rule and any(map(_is_sharded, tf.nest.flatten(arguments)))


def _is_sharded(value: Any) -> bool:
    value = storage(value).handle if isinstance(storage(value), tf.Variable) else value
    return isinstance(value, _private.EagerTensor) and is_dtensor(value)


def _automatic_mesh(tensor: tf.Tensor) -> dtensor.Mesh | None:
    """Return the mesh of a DTensor of a known shape, outside `Runtime.manual`."""
    return mesh_of(tensor) if tensor.shape.is_fully_defined() and not Region.is_entered() else None


def _along_whole_dims(op: Op) -> Results:
    """Gather the dimensions that are padded or tiled. Rows stay split if they are not among them."""
    tensor, mesh, amounts = op.inputs[0], mesh_of(op.inputs[0]), tf.get_static_value(op.inputs[1])
    if mesh is None or amounts is None:
        return op.run()
    changed = amounts != 1 if op.type == "Tile" else amounts.any(-1)
    held = layout_of(tensor)
    # A layout can leave only one dimension as it is.
    kept = [dtensor.MATCH, *[dtensor.UNSHARDED] * (len(changed) - 1)] if held is None else held.sharding_specs
    may_be_split = [tensor.shape[dim] != 1 for dim in range(len(changed))] if op.type == "Tile" else changed
    if held is not None:
        may_be_split = [axis != dtensor.UNSHARDED for axis in kept]
    if not (changed & np.array(may_be_split, bool)).any():
        return op.run()
    axes = [dtensor.UNSHARDED if whole else axis for whole, axis in zip(changed, kept, strict=True)]

    def hold(value: tf.Tensor) -> tf.Tensor:
        return noted(dtensor.relayout(value, dtensor.Layout(axes, mesh)), None, mesh)

    fence = functools.partial(linear_map, hold, hold)
    return list(map(fence, op.run([fence(tensor), *op.inputs[1:]])))


def _scatter(op: Op) -> Results:
    """DTensor's own `ScatterNd` takes an index into the whole result for one into each shard."""
    indices, updates, shape = op.inputs
    if not updates.dtype.is_numeric or Region.is_entered():
        return op.run()
    return [tf.tensor_scatter_nd_add(tf.zeros(shape, updates.dtype), indices, updates, op.name)]


def _where(op: Op) -> Results:
    """DTensor would give each device the positions within its own shard."""
    (condition,), mesh = op.inputs, mesh_of(op.inputs[0])
    if mesh is None or condition.shape.rank is None:
        # It may be split all the same. DTensor has no rule for reversing, and so gathers.
        return op.run([tf.reverse(condition, tf.zeros(0, tf.int32))])
    whole = dtensor.relayout(condition, dtensor.Layout.replicated(mesh, condition.shape.rank))
    return [pin(op.run([whole])[0], dtensor.Layout.replicated(mesh, 2))]


def _matmul(op: Op) -> Results:
    """DTensor cannot multiply rows by rows, unless the transposition is an op of its own."""
    left, right = op.inputs
    mine, theirs = layout_of(left), layout_of(right)
    is_apart = theirs is not None and (mine is None or mine.sharding_specs[0] != theirs.sharding_specs[0])
    is_whole = mesh_of(right) is None or (theirs is not None and theirs.is_fully_replicated())
    if op.attrs.get("transpose_b") and not (is_apart or is_whole):
        return op.run([left, tf.transpose(right)], transpose_b=False)
    return op.run()


def _element_shape(op: Op) -> Results:
    """The gradient of a recurrent layer's input makes a list, whose shape DTensor has to know."""
    shape = _private_variables.shape_behind(op.inputs[0])
    if not shape.is_fully_defined():
        return op.run()
    return [tf.constant(shape.as_list(), op.attrs["shape_type"], [shape.rank])]


def _batch_matmul(op: Op) -> Results:
    """Multiply by a weight with einsum, since this op's gradient makes a matrix for each row."""
    x, y = op.inputs
    if _automatic_mesh(y) is None or y.shape.rank != 2 or not x.shape.rank:
        return op.run()
    if op.attrs.get("adj_x") or y.dtype.is_complex:
        return op.run()
    rows = string.ascii_uppercase[: x.shape.rank - 1]
    return [tf.einsum(f"{rows}i,{'oi' if op.attrs.get('adj_y') else 'io'}->{rows}o", x, y)]


def _split(op: Op) -> Results:
    """DTensor refuses `tf.split` along a split dimension, but gathers one that is sliced."""
    value, *given, axis = op.inputs[::-1] if op.type == "Split" else op.inputs
    if _automatic_mesh(value) is None or (dim := tf.get_static_value(axis)) is None:
        return op.run()
    length, count = value.shape[dim], op.attrs["num_split"]
    if (sizes := tf.get_static_value(given[0]) if given else [length // count] * count) is None:
        return op.run()
    sizes = [length - sum(sizes) - 1 if size == -1 else size for size in sizes]
    if sum(sizes) != length:
        return op.run()
    before, edges = [slice(None)] * (dim % value.shape.rank), itertools.accumulate(sizes, initial=0)
    return [value[(*before, slice(int(start), int(end)))] for start, end in itertools.pairwise(edges)]


def _select(op: Op) -> Results:
    """Give the condition of `tf.where` as many dimensions as the branches have, or DTensor crashes."""
    condition, *branches = op.inputs
    if None not in (ranks := [operand.shape.rank for operand in op.inputs]):
        for _ in range(max(ranks) - ranks[0]):
            condition = tf.expand_dims(condition, 0)
    try:
        return op.run([condition, *branches])
    except UnboundLocalError:  # On its way to a retry, the op's wrapper loses `e` to an `except ... as e`.
        return [_private.select_by_slow_path(condition, branches[0], branches[1], op.name)]


def _index(op: Op) -> Results:
    """Add the dimensions of an index such as ``x[None]`` and reverse those of ``x[::-1]``, then slice."""
    (tensor, begin, end, strides), masks = op.inputs, {}
    new, ellipsis, entries = op.attrs["new_axis_mask"], op.attrs["ellipsis_mask"], begin.shape.num_elements()
    if new and entries is not None and tensor.shape.rank is not None:
        skipped = tensor.shape.rank + new.bit_count() - entries
        for i in range(entries):
            if new >> i & 1:
                tensor = tf.expand_dims(tensor, i + (skipped if ellipsis % (1 << i) else 0))
        masks = {name: op.attrs[name] | new for name in ("begin_mask", "end_mask")} | {"new_axis_mask": 0}
    if (steps := tf.get_static_value(strides)) is not None and (steps < 0).any():
        # DTensor would reverse each shard where it is. Index i of a dimension is -1 - i of its reverse.
        backwards = np.flatnonzero(steps < 0).tolist()
        tensor = tf.reverse(tensor, [i - len(steps) if ellipsis % (1 << i) else i for i in backwards])
        begin, end, strides = _mirrored(begin, steps < 0), _mirrored(end, steps < 0), tf.constant(abs(steps))
    return op.run([tensor, begin, end, strides], **masks)


def _mirrored(indices: tf.Tensor, where: np.ndarray) -> tf.Tensor:
    if (known := tf.get_static_value(indices)) is None:
        return tf.stack([-1 - indices[i] if is_back else indices[i] for i, is_back in enumerate(where)])
    return tf.constant(np.where(where, -1 - known, known), indices.dtype)


_RULES: dict[str, Rule] = {
    **dict.fromkeys(("Split", "SplitV"), _split),
    **dict.fromkeys(("Pad", "PadV2", "Tile"), _along_whole_dims),
    "Where": _where,
    "ScatterNd": _scatter,
    "SelectV2": _select,
    "StridedSlice": _index,
    "MatMul": _matmul,
    "BatchMatMulV2": _batch_matmul,
    "TensorListElementShape": _element_shape,
}
