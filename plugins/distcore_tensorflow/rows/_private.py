"""The private APIs of TensorFlow through which ops, functions and tensors are intercepted."""

import contextlib
import ctypes
import functools
import inspect
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python import pywrap_tfe
from tensorflow.python.data.ops import shard_op, structured_function
from tensorflow.python.eager import context, core, record
from tensorflow.python.eager.polymorphic_function import (
    concrete_function,
    polymorphic_function,
    tracing_compilation,
)
from tensorflow.python.framework import func_graph, op_def_library, op_def_registry, ops
from tensorflow.python.ops import array_ops, cond_v2, custom_gradient, handle_data_util, while_v2
from tensorflow.python.util import tf_decorator

RUNNING_AN_OP_FAST = pywrap_tfe, "TFE_Py_FastPathExecute"
"""Takes a context, an op's type and name, its inputs, and the names and values of its attributes in turn."""
TRACING_AN_OP = op_def_library, "_apply_op_helper"
"""Takes an op's type and name, and its inputs and attributes as keywords."""
TAKING_A_SHAPE = array_ops, "shape_internal"
FINDING_OR_TRACING = tracing_compilation, "_maybe_define_function"
TRACING_A_FUNCTION = func_graph, "func_graph_from_py_func"
CAPTURING = func_graph.FuncGraph, "capture"
CALLING_A_FUNCTION = polymorphic_function.Function, "__call__"
CALLING_A_TRACE = concrete_function.ConcreteFunction, "_call_flat"
TRACING_A_COND = cond_v2, "cond_v2"
TRACING_A_CASE = cond_v2, "indexed_case"
TRACING_A_LOOP = while_v2, "while_loop"
TRACING_FOR_A_DATASET = structured_function.StructuredFunctionWrapper, "__init__"
CUSTOM_GRADIENTS = (custom_gradient, "_eager_mode_decorator"), (custom_gradient, "_graph_mode_decorator")
"""Each takes a function that returns results and their gradient, its arguments and its keywords."""
STARTING_A_TAPE = tf.GradientTape, "_push_tape"
STOPPING_A_TAPE = tf.GradientTape, "_pop_tape"

SHAPE_METHOD, VALUES_METHOD, COPY_METHOD = "_shape_tuple", "_numpy", "_copy"
"""The methods of an eager tensor behind its length, every conversion to Python, and `tf.identity`."""

EagerTensor = ops.EagerTensor
SymbolicTensor = ops.SymbolicTensor
decorating = tf_decorator.make_decorator
is_watched = record.should_record_backprop
may_record = record.could_possibly_record
stop_recording = record.stop_recording

_run_fast = pywrap_tfe.TFE_Py_FastPathExecute
_definition = functools.cache(op_def_registry.get)
_NO_OP = types.SimpleNamespace(
    inputs=(),
    **dict.fromkeys(("get_attr", "_get_attr_type", "_get_attr_bool", "_get_attr_int"), lambda name: None),
)
"""What an op's Python function is shown in place of the op, so that it records nothing a second time."""


def eager_arguments(op: str, arguments: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
    """Return the inputs and the attributes that `RUNNING_AN_OP_FAST` was given."""
    count = len(_definition(op).input_arg)
    return list(arguments[:count]), dict(zip(arguments[count::2], arguments[count + 1 :: 2], strict=True))


def traced_arguments(op: str, keywords: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    """Return the inputs and the attributes that `TRACING_AN_OP` was given."""
    inputs = [keywords.pop(a.name if a.name in keywords else f"{a.name}_") for a in _definition(op).input_arg]
    return inputs, keywords


def eager_results(op: str, results: list[tf.Tensor]) -> Any:
    """Return results as `RUNNING_AN_OP_FAST` does."""
    outputs = _definition(op).output_arg
    if len(outputs) == 1:
        return results if _is_list(outputs[0]) else results[0]
    if not any(map(_is_list, outputs)):
        return results or None
    return results[0].distcore_structure


def traced_results(results: list[tf.Tensor]) -> tuple[Any, ...]:
    """Return results as `TRACING_AN_OP` does. An op without any is the graph's latest."""
    return None, None, _NO_OP if results else tf.compat.v1.get_default_graph().get_operations()[-1], results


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


def graphs_being_traced() -> Iterator[tf.Graph]:
    """Yield the graph of the function being traced, and of those that it is traced within."""
    graph = None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()
    while isinstance(graph, func_graph.FuncGraph):
        yield graph
        graph = graph.outer_graph


def without_signature(function: Any) -> Any:
    """Return a `tf.function` like this one that takes any arguments, and is seldom traced again."""
    return tf.function(
        function.python_function,
        autograph=function._autograph,
        jit_compile=function._jit_compile,
        reduce_retracing=True,
    )


def shape_behind(handle: tf.Tensor) -> tf.TensorShape:
    """Return the shape of the variable that has this handle."""
    known = handle_data_util.get_handle_data(handle).shape_and_type
    return tf.TensorShape(known[0].shape if known else None)


def is_a_share(dataset: Any) -> bool:
    """Whether a dataset comes from one on which `shard` was called."""
    if not isinstance(dataset, tf.data.Dataset):
        return False
    return isinstance(dataset, shard_op._ShardDataset) or any(map(is_a_share, dataset._inputs()))


def is_recomputation(function: Any) -> bool:
    """Whether `tf.recompute_grad` made this function with a custom gradient."""
    return getattr(function, "__module__", None) == custom_gradient.__name__


_GetBuffer = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_void_p, ctypes.c_int)
_BUFFER_SLOT = 20 * ctypes.sizeof(ctypes.c_void_p)
"""Where a type object points to its functions for the buffer protocol."""
_kept: list[Any] = []


@contextlib.contextmanager
def withholding_buffers(is_withheld: Callable[[tf.Tensor], bool]) -> Iterator[None]:
    """Have NumPy ask some eager tensors for their values, instead of reading their memory.

    A type that is written in C offers no way to do that from Python, so its slot is replaced.
    """
    get_slot = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_int)(
        ("PyType_GetSlot", ctypes.pythonapi)
    )
    getter, releaser = get_slot(EagerTensor, 1), get_slot(EagerTensor, 2)
    slot = ctypes.c_void_p.from_address(id(EagerTensor) + _BUFFER_SLOT)
    before = slot.value
    if getter is None:
        yield
        return
    if before is None or ctypes.c_void_p.from_address(before).value != getter:
        raise RuntimeError("This Python lays its types out in a way that distcore does not know.")
    original = _GetBuffer(getter)

    def get(tensor: tf.Tensor, view: int, flags: int) -> int:
        try:
            return -1 if is_withheld(tensor) else original(tensor, view, flags)
        except Exception:  # No exception can leave a callback, and NumPy goes on to `__array__`.
            return -1

    callback = _GetBuffer(get)
    functions = (ctypes.c_void_p * 2)(ctypes.cast(callback, ctypes.c_void_p), releaser)
    _kept.append((callback, functions))  # Another thread may be inside when the scope ends.
    slot.value = ctypes.addressof(functions)
    try:
        yield
    finally:
        slot.value = before


def choices_of(dataset: Any) -> list[Any]:
    """Return the values and functions by which one step of a dataset chooses its examples."""
    names = ["_tensors", "_filenames", "_path", "_start", "_stop", "_step", "_index"]
    names += ["_count"] * ("Skip" in type(dataset).__name__)
    wrapper = structured_function.StructuredFunctionWrapper
    functions = [value._func for value in vars(dataset).values() if isinstance(value, wrapper)]
    return [*map(vars(dataset).get, names), *functions]
