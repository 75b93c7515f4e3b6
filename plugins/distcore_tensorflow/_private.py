"""Every use of TensorFlow's private API, other than those in `_private_ops` and the targets in `patches`."""

import contextlib
import ctypes
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.core.function import trace_type
from tensorflow.core.protobuf import error_codes_pb2
from tensorflow.dtensor.python import api as dtensor_api
from tensorflow.python import pywrap_tfe
from tensorflow.python.autograph.core import config as autograph_config
from tensorflow.python.data.ops import structured_function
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
    custom_gradient,
    gen_math_ops,
    handle_data_util,
    resource_variable_ops,
)
from tensorflow.python.util import tf_decorator

from distcore import BackendError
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


def has_started() -> bool:
    """Whether TensorFlow has fixed its devices, which its first operation does."""
    return context.context()._context_handle is not None


def prefer_nccl() -> None:
    """Have collective ops on GPUs use NCCL even without a hint, which DTensor's do not give."""
    context.context()._collective_use_nccl_communication = True


def start_server(job: str, addresses: Sequence[str], task: int, chunk_bytes: int) -> None:
    """Start TensorFlow as one task of a job, with task 0 resolving the groups of collectives."""
    state = context.context()
    state.configure_collective_ops(
        collective_leader=f"/job:{job}/replica:0/task:0",
        use_nccl_communication=bool(state._collective_use_nccl_communication),
    )
    server = tf.train.ServerDef(
        cluster=tf.train.ClusterSpec({job: list(addresses)}).as_cluster_def(),
        default_session_config=state.config,
        job_name=job,
        task_index=task,
        protocol="grpc",
    )
    server.default_session_config.experimental.recv_buf_max_chunk = chunk_bytes
    state.enable_collective_ops(server)
    state.ensure_initialized()


def disconnect(job: str) -> None:
    """Drop a job from this client's cluster. Otherwise every new function would still be sent there."""
    definition = tf.train.ServerDef()
    definition.CopyFrom(context.get_server_def())
    jobs = definition.cluster.job
    del jobs[[each.name for each in jobs].index(job)]
    context.update_server_def(definition)


def abort_collectives(message: str) -> None:
    """Make every running and later collective op of this process raise `DeadlineExceededError`."""
    context.context().abort_collective_ops(error_codes_pb2.DEADLINE_EXCEEDED, message)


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


def dtype_behind(handle: tf.Tensor) -> tf.DType | None:
    """Return the dtype of the variable that has this eager handle, or None for another kind of resource."""
    known = getattr(handle._handle_data, "shape_and_type", None)
    return tf.as_dtype(known[0].dtype) if known else None


def select_by_slow_path(condition: Any, t: Any, e: Any, name: str | None) -> tf.Tensor:
    """Run `tf.where` eagerly, through `patches.RUNNING_AN_OP`."""
    return gen_math_ops.select_v2_eager_fallback(condition, t, e, name, context.context())


class RedirectedVariable(resource_variable_ops.ResourceVariable):
    """A variable that stores something else than its value. Ordinary ones become this by `transform`."""

    def read(self) -> tf.Tensor:
        """Return the value."""
        raise NotImplementedError

    def _read_variable_op(self, no_copy: bool = False) -> tf.Tensor:
        return self.read()

    def _serialize_to_tensors(self) -> dict[str, tf.Tensor]:
        return {"VARIABLE_VALUE": tf.constant(self.numpy())}

    def _restore_from_tensors(self, restored_tensors: dict[str, tf.Tensor]) -> None:
        self.assign(restored_tensors["VARIABLE_VALUE"])

    def refuse_export(self) -> None:
        """Raise an error if a SavedModel with this variable would be of no use."""

    def _export_to_saved_model_graph(self, *args: Any, **kwargs: Any) -> Any:
        self.refuse_export()
        return super()._export_to_saved_model_graph(*args, **kwargs)

    def read_storage(self) -> tf.Tensor:
        """Return what is stored, and have tapes watch the variable but not record the read."""
        resource_variable_ops.variable_accessed(self)
        with stop_recording():
            return tf.raw_ops.ReadVariableOp(resource=self.handle, dtype=self.dtype)


def named_handle(name: str, like: tf.Variable) -> Any:
    """Return a handle to the variable of that name on the current device, which every client shares.

    In eager code `tf.Variable` makes anonymous ones, that only their maker can reach.
    """
    handle = tf.raw_ops.VarHandleOp(
        dtype=like.dtype, shape=like.shape, container="distcore", shared_name=name
    )
    handle_data_util.copy_handle_data(like.handle, handle)
    return handle


def set_handle(variable: tf.Variable, handle: Any, shape: Any = None) -> None:
    """Give a variable other storage, and leave the old as it is for those who share it."""
    patches.READING_A_VARIABLE.find()
    variable._handle = handle
    if shape is not None:
        variable._shape = tf.TensorShape(shape)


@contextlib.contextmanager
def standing_for(variable: tf.Variable, other: tf.Variable) -> Iterator[None]:
    """Give a variable the class and the storage of another for a while."""
    before = variable.__class__, variable._handle
    variable.__class__, variable._handle = type(other), other.handle
    try:
        yield
    finally:
        variable.__class__, variable._handle = before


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


def shape_behind(handle: tf.Tensor) -> tf.TensorShape:
    """Return the shape of the variable that has this handle."""
    known = handle_data_util.get_handle_data(handle).shape_and_type
    return tf.TensorShape(known[0].shape if known else None)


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
    patches.TENSOR_BUFFER.find()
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
        raise BackendError("distcore does not know this Python's type objects. Use a release that it lists.")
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


def without_sizes(spec: tf.TypeSpec) -> tf.TypeSpec:
    """Return the spec of a dense, ragged or sparse tensor that has as many dimensions, of any sizes."""
    return spec._with_tensor_ranks_only()


def settings_of(dataset: tf.data.Dataset) -> dict[str, Any]:
    """Return what the last step of a dataset was given, mostly by the names of its arguments."""
    return {name.lstrip("_"): value for name, value in vars(dataset).items() if "variant" not in name}


def state_of_a_new_pass(shuffle: tf.data.Dataset) -> bytes:
    """Return the seeds that a shuffle draws next, in some encoding. That uses them up."""
    types, shapes = shuffle._flat_types, shuffle._flat_shapes
    iterator = tf.raw_ops.AnonymousIteratorV3(output_types=types, output_shapes=shapes)
    tf.raw_ops.MakeIterator(dataset=shuffle._variant_tensor, iterator=iterator)
    state = tf.raw_ops.SerializeIterator(resource_handle=iterator, external_state_policy=1)
    return tf.io.serialize_tensor(state).numpy()


def inputs_of(dataset: tf.data.Dataset) -> list[tf.data.Dataset]:
    """Return the datasets that one is made from. A reader of files is made from a dataset of their names."""
    held = (leaf for value in vars(dataset).values() for leaf in tf.nest.flatten(value))
    return list({id(each): each for each in held if isinstance(each, tf.data.Dataset)}.values())


def functions_of(dataset: tf.data.Dataset) -> list[Any]:
    """Return the concrete functions of the last step of a dataset."""
    wrapper = structured_function.StructuredFunctionWrapper
    return [value.function for value in vars(dataset).values() if isinstance(value, wrapper)]
