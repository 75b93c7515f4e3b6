"""Showing the core how values flow through per-device code."""

from collections.abc import Hashable, Iterator, Sequence

import tensorflow as tf

from distcore.backend import Flow
from distcore_tensorflow import _private

_OF_SHAPES = ("OnesLike", "Rank", "Shape", "ShapeN", "Size", "ZerosLike")

Place = tuple[str, ...]
"""The ops and attributes that lead to an inner function."""


def read(results: Sequence[tf.Tensor], axes: Sequence[str]) -> tuple[list[Hashable], list[Flow]]:
    """See `Region.dataflow`. `axes` are those of the mesh."""
    keys = _keys((), list(map(tf.identity, results)))
    return keys, list(_flows((), tf.compat.v1.get_default_graph(), axes))


def _keys(place: Place, tensors: Sequence[tf.Tensor]) -> list[Hashable]:
    return [(place, tensor.name) for tensor in tensors]


def _flows(place: Place, graph: tf.Graph, axes: Sequence[str]) -> Iterator[Flow]:
    for op in graph.get_operations():
        inputs, outputs = _keys(place, op.inputs), _keys(place, op.outputs)
        kind, ends = op.type.removeprefix("Stateless").removeprefix("Stateful"), {}
        if kind in ("Case", "If", "PartitionedCall", "While"):
            for name, inner in _private.functions_of(op).items():
                within = (*place, op.name, name)
                ends[name] = _keys(within, inner.inputs), _keys(within, inner.outputs)
                yield from _flows(within, inner, axes)
        if kind == "While":
            (tested, verdict), (taken, given) = ends["cond"], ends["body"]
            yield from Flow.paired(inputs + given + outputs * 2, outputs * 2 + tested + taken)
            yield Flow(verdict, outputs)
        elif ends:
            choices = int(kind != "PartitionedCall")
            yield Flow(inputs[:choices], outputs)
            for taken, given in ends.values():
                yield from Flow.paired(inputs[choices:] + given, taken + outputs)
        elif kind == "Identity":
            yield Flow(inputs, outputs, label=op.name.rpartition("/")[2])
        elif kind == "IdentityN":
            yield from Flow.paired(inputs, outputs)
        elif not (kind in _OF_SHAPES and all(each.shape.is_fully_defined() for each in op.inputs)):
            yield Flow(inputs, outputs, axes if op.op_def.is_stateful else ())
