"""TensorFlow's private API for tracing, tapes and tensors. The rest is in `_private_*` and `patches`."""

import contextlib
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.core.function import trace_type
from tensorflow.dtensor.python import api as dtensor_api
from tensorflow.python import pywrap_tfe
from tensorflow.python.autograph.core import config as autograph_config
from tensorflow.python.eager import cancellation, context, record
from tensorflow.python.framework import (
    auto_control_deps_utils,
    func_graph,
    op_def_registry,
    ops,
    override_binary_operator,
)
from tensorflow.python.ops import (
    control_flow_util,
    control_flow_util_v2,
    custom_gradient,
    gen_math_ops,
)
from tensorflow.python.util import tf_decorator

from distcore_tensorflow import patches

EagerTensor = ops.EagerTensor
decorating = tf_decorator.make_decorator
may_record = record.could_possibly_record
"""Whether a gradient tape is active."""
is_watched = record.should_record_backprop
"""Whether an active tape would record an operation on a list of tensors."""
CancellationManager = cancellation.CancellationManager
stop_recording = record.stop_recording
recording_is_stopped = pywrap_tfe.TFE_Py_TapeSetIsStopped


def exempt_from_autograph(*packages: str) -> None:
    """Have AutoGraph call the functions of some packages as they are."""
    patches.AUTOGRAPH_RULES.install(lambda rules: (*map(autograph_config.DoNotConvert, packages), *rules))


def keep_from_autograph(kind: Any) -> None:
    """Have AutoGraph let a type of exception through, instead of turning it into a `StagingError`."""
    kind.ag_pass_through = True


def keep_from_operators(kind: type[Exception]) -> None:
    """Have operators let a type of exception through, instead of trying the right operand's method."""

    def has_method(owner: type, name: str) -> bool:
        return not isinstance(sys.exception(), kind) and hasattr(owner, name)

    vars(override_binary_operator).setdefault("hasattr", hasattr)
    patches.RETRYING_AN_OPERATOR.install(lambda _: has_method)


def with_autograph(function: Callable[..., Any]) -> Callable[..., Any]:
    """Convert a user's function as AutoGraph would if the caller were not exempt."""
    if tf.executing_eagerly():
        return function
    autograph = tf.__internal__.autograph
    return autograph.tf_convert(function, autograph.control_status_ctx(), convert_by_default=False)


def in_xla() -> bool:
    """Whether the function being traced will be compiled by XLA."""
    return control_flow_util.GraphOrParentsInXlaContext(tf.compat.v1.get_default_graph())


def as_in_forward_pass(graph: tf.Graph, handle: tf.Tensor) -> tf.Tensor:
    """Return a variable's handle for a graph. The gradient of a loop can use only what the loop has."""
    captures = getattr(getattr(graph, "_forward_graph", None), "captures", ())
    return next((inner for outer, inner in captures if outer is handle or _stands_for(outer, handle)), handle)


def before_loop(tensor: tf.Tensor, handle: tf.Tensor) -> tf.Tensor:
    """Undo the passing of a variable's handle through a loop. Any other tensor is kept."""
    if tensor.dtype != tf.resource or not tf.is_symbolic_tensor(tensor) or tensor.op.type != "While":
        return tensor
    entering = tensor.op.inputs[tensor.value_index]
    return entering if _stands_for(entering, handle) else tensor


def _stands_for(tensor: tf.Tensor, handle: tf.Tensor) -> bool:
    captures = getattr(tensor.graph, "captures", ()) if tf.is_symbolic_tensor(tensor) else ()
    return any(
        inner is tensor and (outer is handle or _stands_for(outer, handle)) for outer, inner in captures
    )


@contextlib.contextmanager
def recording() -> Iterator[None]:
    """Undo any enclosing `stop_recording`, so that new tapes work."""
    stopped = recording_is_stopped()
    pywrap_tfe.TFE_Py_TapeSetRestartOnThread()
    try:
        yield
    finally:
        if stopped:
            pywrap_tfe.TFE_Py_TapeSetStopOnThread()


def container_type(container: Any, tracing_context: Any) -> Any:
    """Return the type that `tf.function` gives an object with `__tf_flatten__` and no `__array__`."""
    metadata, parts = container.__tf_flatten__()
    types = tuple(trace_type.from_value(part, tracing_context) for part in parts)
    return trace_type.custom_nest_trace_type.CustomNestTraceType(type(container), metadata, types)


def record_operation(
    results: Sequence[tf.Tensor], inputs: Sequence[tf.Tensor], backward: Callable[..., Sequence[Any]]
) -> None:
    """Tell the active tapes how to get the inputs' gradients from the results', without adding an op."""
    record.record_operation("Distcore", results, inputs, backward)


def dtensor_has_started() -> bool:
    """Whether this process may have a DTensor."""
    return dtensor_api._dtensor_singleton is not None


def ops_in_functions(graph: tf.Graph) -> set[str]:
    """Return the types of op in the functions that a graph calls, such as the branches of its conditions."""
    return {node.op for function in graph._functions.values() for node in function.cached_definition.node_def}


def definitions_in(function: Any) -> list[Any]:
    """Return the `FunctionDef` of a compiled function, and of each function that it may call."""
    return [each.cached_definition for each in (function, *function.graph._functions.values())]


def functions_of(op: tf.Operation) -> dict[str, tf.Graph]:
    """Return a copy of each function that an op calls, by the name of its attribute."""
    names = {}
    for key, value in op.node_def.attr.items():
        if value.HasField("func"):
            names[key] = value.func.name
        names |= {f"{key} {index}": each.name for index, each in enumerate(value.list.func)}
    return {key: control_flow_util_v2.get_func_graph(op, None, name) for key, name in names.items()}


def skip_graph_optimizer() -> None:
    """Have this thread run functions as they were traced."""
    config = context.context().config
    config.allow_soft_placement = True
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    context.context().function_call_options = context.FunctionCallOptions(config_proto=config)


def alias(tensor: tf.Tensor) -> np.ndarray:
    """Return an array over an eager CPU tensor's memory. Unlike DLPack, this also serves bfloat16."""
    return np.asarray(tensor._numpy_internal())


def members(module: tf.Module, kinds: Any) -> list[Any]:
    """Return the objects of some types that a module and its submodules hold, in a fixed order."""
    return list(module._flatten(predicate=lambda member: isinstance(member, kinds)))


def attributes_of(module: tf.Module) -> dict[str, Any]:
    """Return a module's attributes, without those in which it tracks the others."""
    return {name: value for name, value in vars(module).items() if not name.startswith("_self_")}


def stateless_ops() -> list[str]:
    """Return the names of the ops whose results depend on their inputs alone."""
    definitions = map(op_def_registry.get, dir(tf.raw_ops))
    return [definition.name for definition in definitions if definition and not definition.is_stateful]


def is_stateless_op(name: str) -> bool:
    """Whether this names an op, and not a function, whose results depend on its inputs alone."""
    definition = op_def_registry.get(name)
    return definition is not None and not definition.is_stateful


_written: weakref.WeakKeyDictionary[Any, list[int]] = weakref.WeakKeyDictionary()


def written_inputs(function: Any) -> list[int]:
    """Return the positions of the resources that a compiled function may change."""
    if (graph := function.graph) not in _written:
        read = auto_control_deps_utils.get_read_only_resource_input_indices_graph(graph)
        _written[graph] = [i for i, t in enumerate(graph.inputs) if t.dtype == tf.resource and i not in read]
    return _written[graph]


def select_by_slow_path(condition: Any, t: Any, e: Any, name: str | None) -> tf.Tensor:
    """Run `tf.where` eagerly, through `patches.RUNNING_AN_OP`."""
    return gen_math_ops.select_v2_eager_fallback(condition, t, e, name, context.context())


def forget_traces(function: tf.types.experimental.PolymorphicFunction) -> None:
    """Have a `tf.function` traced anew."""
    function._function_cache.clear()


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


def is_recomputation(function: Any) -> bool:
    """Whether `tf.recompute_grad` made this function with a custom gradient."""
    return getattr(function, "__module__", None) == custom_gradient.__name__
