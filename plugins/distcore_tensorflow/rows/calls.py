"""One application of an op, the same in eager and in traced code, and the table of rules for ops."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import tensorflow as tf

from distcore_tensorflow import _private_ops
from distcore_tensorflow.rows.comm import BatchComm
from distcore_tensorflow.rows.tags import Mode, Rows, Tag, rows_of, state, tagged

Results = list[tf.Tensor]

WRITING = ("Assign", "ResourceApply", "ResourceScatter", "ResourceSparseApply", "ResourceStridedSlice")
"""How the types of the ops begin that change the variable in their first input."""


class Call:
    """An op with its inputs, each a tensor or a list of them, and its attributes."""

    def __init__(self, comm: BatchComm, op: str, inputs: list[Any], attrs: dict[str, Any], name: Any) -> None:
        self.is_per_rank = state.mode is Mode.PER_RANK or state.within_a_row
        self.comm = comm
        self.op = op
        self.inputs = inputs
        self.attrs = attrs
        self._name = name

    def run(self, inputs: Iterable[Any], tag: Tag, **changed: Any) -> Results:
        """Apply the op to what this rank holds, and tag the results."""
        results = _private_ops.apply_op(self.op, list(inputs), self.attrs | changed, self._name)
        return [tagged(result, tag) for result in results]

    def run_whole_but(self, kept: dict[int, Any], tag: Tag, **changed: Any) -> Results:
        """Apply the op to the inputs given by position, and to the whole of the others."""
        inputs = [
            kept[i] if i in kept else tf.nest.map_structure(self.comm.whole, value)
            for i, value in enumerate(self.inputs)
        ]
        return self.run(inputs, tag, **changed)

    def first(self) -> tuple[tf.Tensor, Rows]:
        """Return the first input and its rows, or give up on the rule if it is not split."""
        return self.inputs[0], need(rows_of(self.inputs[0]))

    def cut_alike(self, tensors: list[tf.Tensor]) -> tuple[list[tf.Tensor], Rows]:
        """Split tensors of equally many dimensions like the first of them that is split already."""
        lead = need(next(filter(rows_of, tensors), None))
        rows = need(rows_of(lead))
        return [self.comm.cut(tensor, rows, lead.shape[rows.dim]) for tensor in tensors], rows


Rule = Callable[[Call], Results]
RULES: dict[str, Rule] = {}
"""How to apply an op when an input is cut. Any other op gets whole inputs."""


class NeedsWhole(Exception):
    """A rule does not cover this use of its op."""


def rule(ops: str) -> Callable[[Rule], Rule]:
    """Register a rule for the ops named in a string."""

    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(ops.split(), function))
        return function

    return register


def row_wise(ops: str, condition: Callable[[Call, int, int], Any]) -> None:
    """Register ops that treat each row of their first input alone if ``condition(call, row_dim, ndim)``."""

    @rule(ops)
    def apply(call: Call) -> Results:
        tensor, rows = call.first()
        need(condition(call, rows.dim, tensor.shape.rank))
        return call.run_whole_but({0: tensor}, rows)


def need(value: Any) -> Any:
    """Return a value, or give up on the rule if it is None or False."""
    if value is None or value is False or value is np.False_:
        raise NeedsWhole
    return value


def constant(tensor: tf.Tensor) -> Any:
    """Return a tensor's value as Python numbers, if it is known without running anything."""
    need(rows_of(tensor) is None)
    return np.asarray(need(tf.get_static_value(tensor))).tolist()


def dims(axes: Any, rank: int | None) -> list[int]:
    """Return one axis or several, which may be in a constant tensor, as positive numbers."""
    listed, rank = np.ravel(constant(axes) if isinstance(axes, tf.Tensor) else axes).tolist(), need(rank)
    need(all(-rank <= axis < rank for axis in listed))
    return [axis % rank for axis in listed]


def known_sizes(shape: tf.Tensor) -> list[int | None]:
    """Return what is known of a vector of sizes."""
    if (value := tf.get_static_value(shape)) is not None:
        return np.ravel(value).tolist()
    # Only TensorFlow's inference of shapes sees through slices of partly known vectors. Nothing runs this op.
    inferred = tf.raw_ops.Fill(dims=shape, value=False).shape
    need(inferred.rank)
    return inferred.as_list()


def own_sizes(shape: tf.Tensor, rows: Rows) -> tf.Tensor:
    """Return a vector of sizes for this rank's part. A negative size stays."""
    if (value := tf.get_static_value(shape)) is not None:
        sizes = np.array(value)
        if sizes.ndim and sizes[rows.dim] >= 0:
            need(rows.divides(sizes[rows.dim]))
            sizes[rows.dim] = rows.own(sizes[rows.dim])
        return tf.constant(sizes, shape.dtype)
    size = shape[rows.dim]
    return tf.concat(
        [shape[: rows.dim], [tf.where(size < 0, size, rows.own(size))], shape[rows.dim + 1 :]], 0
    )
