"""Rules for ops that give, change or index a shape."""

import math
from typing import Any

import tensorflow as tf

from distcore_tensorflow import _private_variables
from distcore_tensorflow.rows.calls import (
    Call,
    Results,
    constant,
    dims,
    known_sizes,
    need,
    own_sizes,
    row_wise,
    rule,
)
from distcore_tensorflow.rows.comm import size_of
from distcore_tensorflow.rows.tags import Rows, rows_of, tagged


def whole_sizes(tensor: tf.Tensor, dtype: Any = None) -> tf.Tensor:
    """Return the shape that one device would see. A random draw of that shape is cut like the tensor."""
    dtype = dtype or tf.int32
    if (rows := rows_of(tensor)) is None:
        return tf.shape(tensor, dtype)
    sizes = [size_of(tensor, dim) for dim in range(need(tensor.shape.rank))]
    sizes[rows.dim] = rows.whole(sizes[rows.dim])
    if tensor.shape.is_fully_defined():
        shape = tf.constant(sizes, dtype)
    else:
        shape = tf.stack([tf.constant(n, dtype) if isinstance(n, int) else tf.cast(n, dtype) for n in sizes])
    shape.distcore_shape_of = rows
    return shape


@rule("Shape ShapeN")
def _shape(call: Call) -> Results:
    return [whole_sizes(tensor, call.attrs.get("out_type")) for tensor in tf.nest.flatten(call.inputs)]


@rule("Size")
def _size(call: Call) -> Results:
    return [call.first()[1].whole(call.run(call.inputs, None)[0])]


@rule("Rank TensorListLength")
def _unaffected(call: Call) -> Results:
    return call.run(call.inputs, None)


@rule("EnsureShape")
def _ensure_shape(call: Call) -> Results:
    _, rows = call.first()
    shape = tf.TensorShape(call.attrs["shape"])
    need(shape.rank is None or shape.rank <= rows.dim or rows.divides(shape[rows.dim] or 0))
    return call.run(call.inputs, rows, shape=rows.own_shape(shape))


@rule("Reshape")
def _reshape(call: Call) -> Results:
    """The rows stay cut if a dimension begins where theirs does, and can be cut in the same ratio."""
    (tensor, rows), shape = call.first(), call.comm.whole(call.inputs[1])
    before = rows.whole_shape(tensor.shape)
    after = _reshaped(before, shape)
    ahead = math.prod(map(need, before[: rows.dim]))
    starts = (d for d, size in enumerate(after) if size != 1 and None not in after[:d])
    dim = need(next((d for d in starts if math.prod(after[:d]) == ahead), None))
    rows, checks = rows.at(dim), []
    if after[dim] is not None:
        need(rows.divides(after[dim]))
    elif (value := tf.get_static_value(shape)) is None:
        message = f"{call.comm.line()}: this shape cuts through the rows of the batch. Give it known sizes."
        fits = (shape[dim] < 0) | tf.equal(shape[dim] % sum(rows.shares), 0)
        checks = [tf.raw_ops.Assert(condition=fits, data=[message])]
    else:
        need(value[dim] < 0)
    with tf.control_dependencies(checks):
        (result,) = call.run([tensor, own_sizes(shape, rows)], rows)
    result.set_shape(rows.own_shape(tf.TensorShape(after)))
    return [result]


def _reshaped(before: tf.TensorShape, shape: tf.Tensor) -> list[Any]:
    """Return what is known of the sizes after a reshape."""
    need(before.rank is not None and shape.shape.rank == 1)
    if (value := tf.get_static_value(shape)) is None:  # Nothing runs these ops.
        ghost = tf.compat.v1.placeholder_with_default(tf.zeros([size or 0 for size in before]), before)
        after = tf.reshape(ghost, shape).shape
        need(after.rank)
        return after.as_list()
    sizes, elements = value.tolist(), before.num_elements()
    rest = math.prod(size for size in sizes if size >= 0)
    need(rest > 0)
    return [size if size >= 0 else None if elements is None else elements // rest for size in sizes]


@rule("ExpandDims")
def _expand(call: Call) -> Results:
    tensor, rows = call.first()
    (axis,) = dims(call.inputs[1], need(tensor.shape.rank) + 1)
    return call.run(call.inputs, rows.at(rows.dim + (axis <= rows.dim)))


@rule("Squeeze")
def _squeeze(call: Call) -> Results:
    tensor, rows = call.first()
    axes = dims(call.attrs.get("squeeze_dims") or [], tensor.shape.rank)
    if not axes:  # A rank may have a single row.
        axes = [dim for dim, size in enumerate(tensor.shape) if dim != rows.dim and need(size) == 1]
    need(rows.dim not in axes)
    moved = rows.at(rows.dim - sum(axis < rows.dim for axis in axes))
    return call.run(call.inputs, moved, squeeze_dims=axes) if axes else [tagged(tf.identity(tensor), rows)]


@rule("ConjugateTranspose Transpose")
def _transpose(call: Call) -> Results:
    _, rows = call.first()
    order = constant(call.inputs[1])
    return call.run(call.inputs, rows.at(dims(order, len(order)).index(rows.dim)))


@rule("BroadcastTo")
def _broadcast(call: Call) -> Results:
    (tensor, rows), shape = call.first(), call.comm.whole(call.inputs[1])
    sizes = known_sizes(shape)
    rows = rows.at(rows.dim + len(sizes) - need(tensor.shape.rank))
    (result,) = call.run([tensor, own_sizes(shape, rows)], rows)
    result.set_shape(rows.own_shape(tf.TensorShape(sizes)))
    return [result]


def _is_unpadded(call: Call, dim: int, _: int) -> bool:
    return list(_entry(call.inputs[1], dim)) == [0, 0]


row_wise("MirrorPad Pad PadV2", _is_unpadded)
row_wise("Tile", lambda call, dim, ndim: known_sizes(call.inputs[1])[dim] == 1)


@rule("ReverseSequence")
def _reverse_sequences(call: Call) -> Results:
    tensor, rows = call.first()
    need(rows.dim == (call.attrs.get("batch_dim") or 0))
    return call.run([tensor, call.comm.cut(call.inputs[1], rows.at(0), tensor.shape[rows.dim])], rows)


@rule("ConcatV2")
def _concatenate(call: Call) -> Results:
    tensors, axis = call.inputs
    lead = need(next(filter(rows_of, tensors), None))
    need([need(rows_of(lead)).dim] != dims(axis, lead.shape.rank))
    parts, rows = call.cut_alike(tensors)
    return call.run([parts, axis], rows)


@rule("Pack")
def _stack(call: Call) -> Results:
    parts, rows = call.cut_alike(call.inputs[0])
    (axis,) = dims(call.attrs.get("axis") or 0, need(parts[0].shape.rank) + 1)
    return call.run([parts], rows.at(rows.dim + (axis <= rows.dim)))


@rule("Unpack")
def _unstack(call: Call) -> Results:
    tensor, rows = call.first()
    (axis,) = dims(call.attrs.get("axis") or 0, tensor.shape.rank)
    need(axis != rows.dim)
    return call.run(call.inputs, rows.at(rows.dim - (axis < rows.dim)))


@rule("Split SplitV")
def _split(call: Call) -> Results:
    place, axis = (1, call.inputs[0]) if call.op == "Split" else (0, call.inputs[2])
    tensor = call.inputs[place]
    rows = need(rows_of(tensor))
    need([rows.dim] != dims(axis, tensor.shape.rank))
    return call.run_whole_but({place: tensor}, rows)


@rule("OneHot")
def _one_hot(call: Call) -> Results:
    tensor, rows = call.first()
    axis = call.attrs.get("axis")
    return call.run_whole_but({0: tensor}, rows.at(rows.dim + (axis is not None and 0 <= axis <= rows.dim)))


@rule("Slice")
def _slice(call: Call) -> Results:
    tensor, rows = call.first()
    begin, size = map(call.comm.whole, call.inputs[1:])
    length = need(tf.get_static_value(size, partial=True))[rows.dim]
    need(known_sizes(begin)[rows.dim] == 0 and need(length) in (-1, rows.whole_shape(tensor.shape)[rows.dim]))
    return call.run([tensor, begin, own_sizes(size, rows)], rows)


@rule("StridedSlice")
def _index(call: Call) -> Results:
    tensor, rows = call.first()
    begin, end, strides = call.inputs[1:]
    entries = need(begin.shape.num_elements())
    masks = {
        k: call.attrs.get(f"{k}_mask") or 0 for k in ("begin", "end", "ellipsis", "new_axis", "shrink_axis")
    }
    source = target = 0
    for entry in range(entries):
        has = {name: bool(mask >> entry & 1) for name, mask in masks.items()}
        if has["ellipsis"]:
            skipped = need(tensor.shape.rank) + masks["new_axis"].bit_count() - entries + 1
            if source + skipped > rows.dim:
                break
            source, target = source + skipped, target + skipped
        elif has["new_axis"]:
            target += 1
        elif source == rows.dim:
            size = rows.whole_shape(tensor.shape)[rows.dim]
            need(not has["shrink_axis"] and _entry(strides, entry) == 1)
            need(has["begin"] or _entry(begin, entry) == 0)
            need(has["end"] or _entry(end, entry) >= need(size))
            break
        else:
            source, target = source + 1, target + (not has["shrink_axis"])
    return call.run_whole_but({0: tensor}, rows.at(target + rows.dim - source))


def _entry(vector: tf.Tensor, index: int) -> Any:
    return need(need(tf.get_static_value(vector, partial=True))[index])


@rule("GatherV2 ResourceGather")
def _gather(call: Call) -> Results:
    table, indices = call.inputs[:2]
    shared, depth = call.attrs.get("batch_dims") or 0, need(indices.shape.rank)
    shared += depth if shared < 0 else 0
    is_stored = call.op == "ResourceGather"
    (axis,) = [shared] if is_stored else dims(call.inputs[2], table.shape.rank)
    of_table, of_indices = rows_of(table), rows_of(indices)
    if any(rows and rows.dim < shared for rows in (of_table, of_indices)):
        need(not is_stored and (of_table or need(of_indices)).dim < shared)
        parts, rows = call.cut_alike([table, indices])
        return call.run_whole_but(dict(enumerate(parts)), rows)
    if of_indices:
        shape = _private_variables.shape_behind(table) if is_stored else table.shape
        if shape.rank is not None:
            call.comm.looked_up.add(tuple(shape))
        return call.run_whole_but({1: indices}, of_indices.at(axis + of_indices.dim - shared))
    rows = need(of_table)
    need(rows.dim != axis)
    return call.run_whole_but({0: table}, rows if rows.dim < axis else rows.at(rows.dim + depth - shared - 1))


@rule("GatherNd ResourceGatherNd")
def _gather_points(call: Call) -> Results:
    indices = call.inputs[1]
    rows = need(rows_of(indices))
    need(rows.dim < need(indices.shape.rank) - 1)
    return call.run_whole_but({1: indices}, rows)


@rule("Conv2DBackpropInput Conv3DBackpropInputV2 DepthwiseConv2dNativeBackpropInput")
def _transposed_convolution(call: Call) -> Results:
    shape, _, tensor = call.inputs
    rows: Rows = need(rows_of(tensor))
    need(rows.dim == 0 and shape.shape.num_elements() == tensor.shape.rank)
    (result,) = call.run_whole_but({0: own_sizes(call.comm.whole(shape), rows), 2: tensor}, rows)
    result.set_shape([tensor.shape[0], *known_sizes(shape)[1:]])
    return [result]
