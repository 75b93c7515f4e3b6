"""Carrying tags into and out of a `tf.function`."""

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import attrs
import tensorflow as tf

from distcore_tensorflow import _private, patches
from distcore_tensorflow.rows.comm import BatchComm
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
from distcore_tensorflow.sharded.layouts import is_dtensor


def leaves_of(tree: Any) -> list[Any]:
    """Return the tensors in a nest, also those inside ragged and sparse ones."""
    return tf.nest.flatten(tree, expand_composites=True)


@attrs.frozen
class _Tagged(tf.types.experimental.TraceType):
    """The type of a tagged argument. Its spec is that of what this rank holds."""

    spec: Any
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

    def from_tensors(self, tensors: Iterator[tf.Tensor]) -> tf.Tensor:
        return next(tensors)

    def flatten(self) -> list[tf.TensorSpec]:
        return self.spec.flatten()

    def cast(self, value: Any, cast_context: Any) -> Any:
        if isinstance(value, tf.Tensor) and self.tag != tag_of(value):
            return value
        with plain():
            return self.spec.cast(value, cast_context)


def _with_tags(spec_of: Callable[[tf.Tensor, Any], Any]) -> Callable[[tf.Tensor, Any], Any]:
    def type_of(tensor: tf.Tensor, context: Any) -> Any:
        tag = tensor.distcore_tag
        if tag is None or state.resumed is not Mode.GLOBAL or not hasattr(context, "distcore_argument"):
            return spec_of(tensor, context)
        spec = spec_of(tensor, context)
        return _Tagged(spec, tag)

    return type_of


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


@contextlib.contextmanager
def across_functions(comm: Callable[[], BatchComm]) -> Iterator[None]:
    """Trace a function for the tags of its arguments, and tag its results as they were while it was traced.

    A function that was traced without tags, such as a loaded one, gets whole tensors.
    """
    twins: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()

    def run(original: Callable[..., Any], function: Any, tensor_inputs: Any, captured_inputs: Any) -> Any:
        heeded, graph = state.mode is Mode.GLOBAL, function.graph
        if state.within_a_row and any(map(rows_of, tensor_inputs + captured_inputs)):
            raise NotByRow
        with plain():
            tags = list(map(tag_of, tensor_inputs))
            wanted = list(map(tag_of, graph.inputs[: len(tags)]))
            if (
                heeded
                and any(tag in RANDOM for tag in tags)
                and _runs_on_a_mesh(tensor_inputs + captured_inputs)
            ):
                tensor_inputs = list(map(comm().whole, tensor_inputs))
            elif heeded and tags != wanted:
                default = Mark.TOTAL if any(map(is_collective, tags)) else None
                tensor_inputs = [
                    comm().conformed(tensor, tag or default)
                    for tensor, tag in zip(tensor_inputs, wanted, strict=True)
                ]
            comm().constants.before_trace_runs(graph, tensor_inputs)
            results = original(function, tensor_inputs, captured_inputs)
        if heeded and (tags := getattr(graph, "distcore_result_tags", [])):
            list(map(tagged, leaves_of(results), tags))
        return results

    def call(original: Callable[..., Any], function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """An input_signature has no room for tags, so rows go to a copy of the function without one."""
        if function.input_signature is not None and state.mode is Mode.GLOBAL:
            leaves = tf.nest.flatten((args, kwargs))
            if any(map(rows_of, leaves)) and _fits(args, function.input_signature) and not kwargs:
                if function not in twins:
                    twins[function] = _private.without_signature(function)
                return twins[function](*args)
        constants = comm().constants
        clock, results = constants.clock, original(function, *args, **kwargs)
        constants.after_call(function, clock)
        return results

    with (
        patches.TRACING_TYPE.installed(_with_tags),
        patches.FINDING_OR_TRACING.wrapping(_find_or_trace),
        patches.TRACING_A_FUNCTION.wrapping(_trace),
        patches.CAPTURING.wrapping(_capture),
        patches.CALLING_A_TRACE.wrapping(run),
        patches.CALLING_A_FUNCTION.wrapping(call),
    ):
        yield


def _runs_on_a_mesh(inputs: list[tf.Tensor]) -> bool:
    return tf.executing_eagerly() and any(map(is_dtensor, inputs))


def _fits(args: Any, signature: Any) -> bool:
    """Whether the arguments are tensors that the signature would take as they are."""
    given, specs = tf.nest.flatten(args), tf.nest.flatten(signature)
    return len(given) == len(specs) and all(
        isinstance(value, tf.Tensor) and spec.is_compatible_with(value)
        for value, spec in zip(given, specs, strict=True)
    )
