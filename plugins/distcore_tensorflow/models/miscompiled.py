"""Finding the ops of a traced function that DTensor would compile into something else, without an error."""

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from distcore_tensorflow import _private

_GATHERING = ("Relayout", "ReverseV2")
_WITHOUT_VALUES = ("Const", "Rank", "Shape", "ShapeN", "Size")
"""DTensor knows their results while it compiles."""


def find(function: Any) -> str | None:
    """Say what is wrong with a function or with one that it calls, if anything is."""
    for definition in _private.definitions_in(function):
        nodes = {node.name: node for node in definition.node_def}
        sources = functools.partial(_sources, nodes)
        for node in nodes.values():
            if node.op == "Where" and getattr(sources(node)[0], "op", None) not in _GATHERING:
                return "tf.where was traced before the model was sharded"
            if node.op == "StridedSlice":
                _, _, end, strides = sources(node)
                if getattr(strides, "op", None) == "Const" and min(_value(strides), default=0) < 0:
                    return "a slice that runs backwards was traced before the model was sharded"
                if any(_has_values(each, sources) for each in (strides, *_ends(node, end, sources))):
                    return "the end or the step of a slice depends on a tensor"
    return None


def _sources(nodes: dict[str, Any], node: Any) -> list[Any]:
    """Return the nodes that give a node its inputs, with None for an argument of the function."""
    return [nodes.get(name.partition(":")[0]) for name in node.input if not name.startswith("^")]


def _value(constant: Any) -> list[int]:
    return tf.make_ndarray(constant.attr["value"].tensor).ravel().tolist()


def _ends(node: Any, end: Any, sources: Callable[[Any], list[Any]]) -> list[Any]:
    """Return the nodes of those ends of a slice that count. That of ``x[i]`` does not."""
    end_mask, shrink_mask = (getattr(node.attr.get(f"{n}_mask"), "i", 0) for n in ("end", "shrink_axis"))
    unused = end_mask | shrink_mask
    if getattr(end, "op", None) != "Pack":
        return [end]
    return [entry for i, entry in enumerate(sources(end)) if not unused >> i & 1]


def _has_values(node: Any, sources: Callable[[Any], list[Any]]) -> bool:
    pending, seen = [node], set()
    while pending:
        if (last := pending.pop()) is None or last.op.startswith(("Random", "StatefulPartitionedCall")):
            return True
        if last.op not in _WITHOUT_VALUES and last.name not in seen:
            seen.add(last.name)
            pending += sources(last)
    return False
