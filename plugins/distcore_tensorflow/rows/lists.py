"""Rules for the ops behind `tf.TensorArray`, whose tag describes each of its elements."""

import tensorflow as tf

from distcore_tensorflow.rows.calls import Call, Results, need, own_sizes, rule
from distcore_tensorflow.rows.tags import Mark, Rows, rows_of, tag_of, tracing_a_step

MAKING = ("EmptyTensorList", "TensorListReserve")


def make(call: Call) -> Results:
    """Make a list without saying how large its elements are, since they may turn out to be cut."""
    shape, *rest = call.inputs
    if not tracing_a_step():
        return call.run(call.inputs, None)
    unknown = (
        tf.constant([-1] * shape.shape[0], shape.dtype) if shape.shape.rank and shape.shape[0] else shape
    )
    return call.run([unknown, *rest], Mark.EMPTY)


@rule("TensorListFromTensor")
def _unstack(call: Call) -> Results:
    tensor, rows = call.first()
    need(rows.dim > 0)
    rows = rows.at(rows.dim - 1)
    return call.run([tensor, own_sizes(call.inputs[1], rows)], rows)


@rule("TensorListGetItem TensorListGather TensorListStack")
def _read(call: Call) -> Results:
    _, rows = call.first()
    kept = {0: call.inputs[0], len(call.inputs) - 1: own_sizes(call.inputs[-1], rows)}
    return call.run_whole_but(kept, rows if call.op == "TensorListGetItem" else rows.at(rows.dim + 1))


@rule("TensorListPushBack TensorListSetItem")
def _write(call: Call) -> Results:
    handle, item = call.inputs[0], call.inputs[-1]
    rows: Rows = need(rows_of(item) if tag_of(handle) is Mark.EMPTY else rows_of(handle))
    return call.run_whole_but({0: handle, len(call.inputs) - 1: call.comm.cut(item, rows)}, rows)
