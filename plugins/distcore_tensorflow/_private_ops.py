"""Running or tracing an op by its type, through TensorFlow's private API. For code that intercepts ops."""

import contextlib
import functools
import inspect
import types
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import context, core
from tensorflow.python.framework import op_def_registry

from distcore_tensorflow import patches

_run_fast = patches.RUNNING_AN_OP_FAST.find()
_definition = functools.cache(op_def_registry.get)
_NO_OP = types.SimpleNamespace(
    inputs=(),
    **dict.fromkeys(("get_attr", "_get_attr_type", "_get_attr_bool", "_get_attr_int"), lambda name: None),
)
"""What an op's Python function is shown in place of the op, so that it records nothing a second time."""


@contextlib.contextmanager
def intercepting(
    takes: Callable[[str, Any], bool], apply: Callable[[str, list[Any], dict[str, Any], Any], list[tf.Tensor]]
) -> Iterator[None]:
    """Stand between TensorFlow's Python functions and its ops, in eager and in traced code.

    `takes` chooses an op by its type and arguments. `apply` gets its type, inputs, attributes and name.
    """

    def eager(original: Callable[..., Any]) -> Callable[..., Any]:
        def run(context: Any, op: str, name: Any, *arguments: Any) -> Any:
            if not takes(op, arguments):
                return original(context, op, name, *arguments)
            count = len(_definition(op).input_arg)
            attrs = dict(zip(arguments[count::2], arguments[count + 1 :: 2], strict=True))
            return _eager_results(op, apply(op, list(arguments[:count]), attrs, name))

        return run

    def traced(original: Callable[..., Any]) -> Callable[..., Any]:
        def add(op: str, /, name: Any = None, **keywords: Any) -> Any:
            if not takes(op, keywords.values()):
                return original(op, name, **keywords)
            names = [a.name if a.name in keywords else f"{a.name}_" for a in _definition(op).input_arg]
            results = apply(op, list(map(keywords.pop, names)), keywords, name)
            # An op without results is the graph's latest.
            return (
                None,
                None,
                _NO_OP if results else tf.compat.v1.get_default_graph().get_operations()[-1],
                results,
            )

        return add

    with patches.RUNNING_AN_OP_FAST.installed(eager), patches.TRACING_AN_OP.installed(traced):
        yield


def inputs_among(op: str, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """Return an op's inputs, from what follows its name in a call of `patches.RUNNING_AN_OP_FAST`."""
    return arguments[: len(_definition(op).input_arg)]


def _eager_results(op: str, results: list[tf.Tensor]) -> Any:
    """Return results as `patches.RUNNING_AN_OP_FAST` does."""
    outputs = _definition(op).output_arg
    if len(outputs) == 1:
        return results if _is_list(outputs[0]) else results[0]
    if not any(map(_is_list, outputs)):
        return results or None
    return results[0].distcore_structure


def convert_inputs(op: str, inputs: list[Any]) -> list[Any]:
    """Make tensors of an op's inputs, of the dtypes that the op would choose."""
    if all(isinstance(value, tf.Tensor) for value in inputs):
        return inputs
    definition = _definition(op)
    pairs = list(zip(definition.input_arg, inputs, strict=True))
    known: dict[str, Any] = {}
    for argument, value in pairs:
        for each in value if _is_list(argument) else [value]:
            if argument.type_attr and (tf.is_tensor(each) or hasattr(each, "__tf_tensor__")):
                known.setdefault(argument.type_attr, tf.as_dtype(each.dtype))
    defaults = {attr.name: attr.default_value.type for attr in definition.attr}

    def convert(argument: Any, value: Any) -> tf.Tensor:
        if isinstance(value, tf.Tensor):
            return value
        hint = argument.type or known.get(argument.type_attr) or defaults.get(argument.type_attr) or None
        tensor = tf.convert_to_tensor(value, dtype_hint=hint and tf.as_dtype(hint))
        if argument.type_attr:
            known.setdefault(argument.type_attr, tensor.dtype)
        return tensor

    return [[convert(a, each) for each in value] if _is_list(a) else convert(a, value) for a, value in pairs]


def apply_op(op: str, inputs: list[Any], attrs: dict[str, Any], name: Any) -> list[tf.Tensor]:
    """Run or trace an op, and return its results as one list."""
    if (state := context.context()).executing_eagerly():
        try:
            pairs = (each for pair in attrs.items() for each in pair)
            return _listed(op, _run_fast(state, op, name, *inputs, *pairs))
        except (core._FallbackException, core._NotOkStatusException):
            pass  # The op's own function converts more, and words the errors.
    return call_op(op, inputs, attrs, name)


def call_op(op: str, inputs: list[Any], attrs: dict[str, Any], name: Any) -> list[tf.Tensor]:
    """Like `apply_op`, but always through the op's Python function, and so through what intercepts it."""
    function, names = _function_of(op)
    keywords = {names.get(key, key): value for key, value in attrs.items()}
    return _listed(op, function(**dict(zip(names.values(), inputs, strict=False)), **keywords, name=name))


def _listed(op: str, results: Any) -> list[tf.Tensor]:
    if isinstance(results, tf.Tensor):
        return [results]
    flat = [each for each in tf.nest.flatten(results) if isinstance(each, tf.Tensor)]
    if flat and len(outputs := _definition(op).output_arg) > 1 and any(map(_is_list, outputs)):
        flat[0].distcore_structure = list(results)
    return flat


@functools.cache
def _function_of(op: str) -> tuple[Callable[..., Any], dict[str, str]]:
    """Return an op's Python function, and its names for the op's inputs and for renamed attributes."""
    function, definition = getattr(tf.raw_ops, op), _definition(op)
    spelled = [name for name in inspect.signature(function).parameters if name != "name"]
    names = dict(zip((argument.name for argument in definition.input_arg), spelled, strict=False))
    attrs = [attr.name for attr in definition.attr]
    inferred = {n for a in definition.input_arg for n in (a.type_attr, a.number_attr, a.type_list_attr)}
    missing = [name for name in attrs if name not in spelled and name not in inferred]
    others = [name for name in spelled[len(names) :] if name not in attrs]
    return function, names | dict(zip(missing, others, strict=False))


def _is_list(argument: Any) -> bool:
    return bool(argument.number_attr or argument.type_list_attr)
