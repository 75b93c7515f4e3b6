"""Carrying tags into and out of a `tf.function`."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import tensorflow as tf

from distcore.backend import Patch
from distcore_tensorflow import _private, patches
from distcore_tensorflow.rows.comm import current
from distcore_tensorflow.rows.tags import (
    RANDOM,
    Mark,
    Mode,
    NotByRow,
    Tag,
    in_mode,
    is_collective,
    plain,
    rows_of,
    state,
    tag_of,
    tagged,
)
from distcore_tensorflow.sharded.layouts import ArgumentType, is_dtensor

_twins: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
"""For functions with an input_signature, a copy without one."""


def leaves_of(tree: Any) -> list[Any]:
    """Return the tensors in a nest, also those inside ragged and sparse ones."""
    return tf.nest.flatten(tree, expand_composites=True)


@attrs.frozen
class _Tagged(ArgumentType):
    """The type of a tagged argument. Its spec is that of what this rank holds."""

    tag: Tag

    def is_subtype_of(self, other: Any) -> bool:
        if isinstance(other, _Tagged):
            return self.tag == other.tag and self.spec.is_subtype_of(other.spec)
        return False

    def most_specific_common_supertype(self, others: Sequence[Any]) -> "_Tagged | None":
        if not all(isinstance(other, _Tagged) and other.tag == self.tag for other in others):
            return None
        spec = self.spec.most_specific_common_supertype([other.spec for other in others])
        return None if spec is None or spec.flatten()[0].shape.rank is None else _Tagged(spec, self.tag)

    def placeholder_value(self, placeholder_context: Any) -> Any:
        return tagged(self.spec.placeholder_value(placeholder_context), self.tag)

    def to_tensors(self, value: Any) -> list[tf.Tensor]:
        return [value]

    def cast(self, value: Any, cast_context: Any) -> Any:
        if isinstance(value, tf.Tensor) and self.tag != tag_of(value):
            return value
        with plain():
            return self.spec.cast(value, cast_context)


def _type_with_tag(original: Callable[..., Any], tensor: tf.Tensor, context: Any) -> Any:
    spec, tag = original(tensor, context), tensor.distcore_tag
    is_heeded = state.resumed is Mode.GLOBAL and hasattr(context, "distcore_argument")
    return _Tagged(spec, tag) if tag is not None and is_heeded else spec


def _find_or_trace(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with in_mode(Mode.PLAIN, state.mode):
        return original(*args, **kwargs)


def _trace(original: Callable[..., Any], name: str, python_func: Any, *args: Any, **kwargs: Any) -> Any:
    mode = state.resumed or state.mode
    tags: list[Tag] = []

    def program(*args: Any, **kwargs: Any) -> Any:
        with in_mode(mode):
            results = python_func(*args, **kwargs)
        tags.extend(map(tag_of, leaves_of(results)))
        return results

    with plain():
        graph = original(name, _private.decorating(python_func, program), *args, **kwargs)
    graph.distcore_result_tags = tags if any(tags) else []
    return graph


def _capture(original: Callable[..., Any], graph: Any, tensor: Any, *args: Any, **kwargs: Any) -> Any:
    if (tag := tag_of(tensor)) is None:
        return original(graph, tensor, *args, **kwargs)
    with plain():
        return tagged(original(graph, tensor, *args, **kwargs), tag)


def _run(original: Callable[..., Any], function: Any, tensor_inputs: Any, captured_inputs: Any) -> Any:
    """Tag the results as they were while traced. What was traced without tags gets whole tensors."""
    heeded, graph = state.mode is Mode.GLOBAL, function.graph
    if state.within_a_row and any(map(rows_of, tensor_inputs + captured_inputs)):
        raise NotByRow
    with plain():
        tags = list(map(tag_of, tensor_inputs))
        wanted = list(map(tag_of, graph.inputs[: len(tags)]))
        if heeded and any(tag in RANDOM for tag in tags) and _runs_on_a_mesh(tensor_inputs + captured_inputs):
            tensor_inputs = list(map(current().whole, tensor_inputs))
        elif heeded and tags != wanted:
            default = Mark.TOTAL if any(map(is_collective, tags)) else None
            tensor_inputs = [
                current().conformed(tensor, tag or default)
                for tensor, tag in zip(tensor_inputs, wanted, strict=True)
            ]
        current().constants.note_call(graph, tensor_inputs)
        results = original(function, tensor_inputs, captured_inputs)
        current().constants.after_call(graph)
    if heeded and (tags := getattr(graph, "distcore_result_tags", [])):
        list(map(tagged, leaves_of(results), tags))
    return results


def _call(original: Callable[..., Any], function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """An input_signature has no room for tags, so rows go to a copy of the function without one."""
    if function.input_signature is not None and state.mode is Mode.GLOBAL:
        leaves = tf.nest.flatten((args, kwargs))
        if any(map(rows_of, leaves)) and _fits(args, function.input_signature) and not kwargs:
            if function not in _twins:
                _twins[function] = _private.without_signature(function)
            return _twins[function](*args)
    return original(function, *args, **kwargs)


def _runs_on_a_mesh(inputs: list[tf.Tensor]) -> bool:
    return tf.executing_eagerly() and any(map(is_dtensor, inputs))


def _fits(args: Any, signature: Any) -> bool:
    """Whether the arguments are tensors that the signature would take as they are."""
    given, specs = tf.nest.flatten(args), tf.nest.flatten(signature)
    return len(given) == len(specs) and all(
        isinstance(value, tf.Tensor) and spec.is_compatible_with(value)
        for value, spec in zip(given, specs, strict=True)
    )


WRAPPERS: dict[Patch, Any] = {
    patches.TRACING_TYPE: _type_with_tag,
    patches.FINDING_OR_TRACING: _find_or_trace,
    patches.TRACING_A_FUNCTION: _trace,
    patches.CAPTURING: _capture,
    patches.CALLING_A_TRACE: _run,
    patches.CALLING_A_FUNCTION: _call,
}
