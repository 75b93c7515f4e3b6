"""Every use of TensorFlow's and Keras's private APIs, but for those in `rows/_private.py`."""

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Any

import numpy as np
import tensorflow as tf
from keras.src.backend.common import global_state
from keras.src.saving import keras_saveable, saving_lib
from keras.src.trainers.data_adapters import data_adapter
from keras.src.utils import naming
from tensorflow.core.function import trace_type
from tensorflow.core.function.polymorphism import function_type
from tensorflow.core.protobuf import error_codes_pb2
from tensorflow.dtensor.python import api as dtensor_api
from tensorflow.python import pywrap_tfe
from tensorflow.python.autograph.core import config as autograph_config
from tensorflow.python.data.ops import from_tensor_slices_op
from tensorflow.python.eager import cancellation, context, execute, record
from tensorflow.python.eager.polymorphic_function.atomic_function import (
    AtomicFunction,
    InterpolateRuntimeError,
)
from tensorflow.python.framework import auto_control_deps_utils, op_def_registry, ops
from tensorflow.python.ops import (
    control_flow_util,
    gen_array_ops,
    gen_math_ops,
    gen_nn_ops,
    handle_data_util,
    resource_variable_ops,
    while_v2,
)

BUILD_METHODS = ("build", "_maybe_build")
"""The methods of a Keras layer inside which its variables come to exist."""
END_OF_PASS_METHOD = "_get_metrics_result_or_logs"
"""The method that a Keras model calls once after the last batch of an epoch or of an evaluation."""
ALL_VARIABLES = "_variables"
"""The attribute in which a Keras optimizer lists its own."""
BOOKKEEPING_PREFIX = "_self_"
"""Of the attributes with which a `tf.Module` tracks the others."""
FIRST_EPOCH = "_initial_epoch"
"""The attribute of a Keras model by which a callback has `fit` begin at a later epoch."""
MOMENTS_METHOD = "_moments"
"""The method from which a Keras batch normalization has the mean and the variance of its inputs."""

RUNNING_AN_OP = execute, "execute"
"""Takes an eager op or a function, the number of its results, its inputs, and more."""
REFUSING_AN_OP = ops, "raise_from_not_ok_status"
"""Takes the status of an op's fast path, and a name. If it returns, the op goes on to `RUNNING_AN_OP`."""
TYPING_AN_ARGUMENT = function_type, "_make_validated_mono_param"
"""Takes the name, value and kind of a `tf.function`'s argument, a tracing context, and a constraint."""
RUNNING_A_FUNCTION = AtomicFunction, "call_flat"
"""Takes a traced function, then the tensors among its arguments and those that it has captured."""
FEEDING_A_LOOPS_GRADIENT = while_v2, "_resolve_grad_captures"
"""Returns the tensors that the gradient of a loop takes from outside."""
STARTING_DTENSOR = dtensor_api, "reset_dtensor_device"
"""Takes `is_async`, and makes the device that runs all ops on DTensors."""
FUNCTION_SCOPE = InterpolateRuntimeError
"""The context manager inside which every `tf.function` runs."""

DataAdapter = data_adapter.DataAdapter
EagerTensor = ops._EagerTensorBase
CancellationManager = cancellation.CancellationManager
stop_recording = record.stop_recording
recording_is_stopped = pywrap_tfe.TFE_Py_TapeSetIsStopped


def has_started() -> bool:
    """Whether TensorFlow has fixed its devices, which its first operation does."""
    return context.context()._context_handle is not None


def start_server(job: str, addresses: Sequence[str], task: int, chunk_bytes: int) -> None:
    """Start TensorFlow as one task of a job, with task 0 resolving the groups of collectives."""
    state = context.context()
    state.configure_collective_ops(collective_leader=f"/job:{job}/replica:0/task:0")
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


def exempt_from_autograph(package: str) -> None:
    """Have AutoGraph call a package's functions as they are."""
    autograph_config.CONVERSION_RULES = (
        autograph_config.DoNotConvert(package),
        *autograph_config.CONVERSION_RULES,
    )


def keep_from_autograph(kind: Any) -> None:
    """Have AutoGraph let a type of exception through, instead of turning it into a `StagingError`."""
    kind.ag_pass_through = True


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


def may_record() -> bool:
    """Whether a gradient tape is active."""
    return record.could_possibly_record()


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


def is_watched(tensors: Sequence[tf.Tensor]) -> bool:
    """Whether an active tape would record an operation on these tensors."""
    return record.should_record_backprop(tensors)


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
    """Return the `FunctionDef` of what `RUNNING_A_FUNCTION` takes, and of each function that it may call."""
    return [each.cached_definition for each in (function, *function.graph._functions.values())]


def module_of_op(name: str) -> ModuleType:
    """Return the module through which TensorFlow's own code calls an op, by its Python name."""
    return next(each for each in (gen_array_ops, gen_math_ops, gen_nn_ops) if hasattr(each, name))


def skip_graph_optimizer() -> None:
    """Have this thread run functions as they were traced."""
    config = context.context().config
    config.allow_soft_placement = True
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    context.context().function_call_options = context.FunctionCallOptions(config_proto=config)


def alias(tensor: tf.Tensor) -> np.ndarray:
    """Return an array over an eager CPU tensor's memory. Unlike DLPack, this also serves bfloat16."""
    return np.asarray(tensor._numpy_internal())


def backing_variable(variable: Any) -> tf.Variable | None:
    """Return the `tf.Variable` behind a Keras variable, or None if Keras has put off creating it."""
    return variable._value


def set_backing_variable(variable: Any, backing: tf.Variable) -> None:
    """Put another `tf.Variable` behind a Keras variable."""
    variable._value = backing


def layers_within(layer: Any) -> list[Any]:
    """Return a Keras layer and all those below it."""
    return layer._flatten_layers()


def members(module: tf.Module, kinds: Any) -> list[Any]:
    """Return the objects of some types that a module and its submodules hold, in a fixed order."""
    return list(module._flatten(predicate=lambda member: isinstance(member, kinds)))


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
    """Return the positions of the resources that what `RUNNING_A_FUNCTION` takes may change."""
    if (graph := function.graph) not in _written:
        read = auto_control_deps_utils.get_read_only_resource_input_indices_graph(graph)
        _written[graph] = [i for i, t in enumerate(graph.inputs) if t.dtype == tf.resource and i not in read]
    return _written[graph]


def dtype_behind(handle: tf.Tensor) -> tf.DType | None:
    """Return the dtype of the variable that has this eager handle, or None for another kind of resource."""
    known = getattr(handle._handle_data, "shape_and_type", None)
    return tf.as_dtype(known[0].dtype) if known else None


def symbolic_build(model: Any, batch: Any) -> None:
    """Have a compiled Keras model make the variables of its metrics and its optimizer."""
    model._symbolic_build(data_batch=batch)


def variables_of(optimizer: Any) -> list[Any]:
    """Return the variables that a built Keras optimizer updates, in the order of its lists of slots."""
    return list(optimizer._trainable_variables)


def reduction_dims(normalization: Any) -> list[int]:
    """Return the dimensions over which a Keras batch normalization takes its statistics."""
    return list(normalization._reduction_axes)


def select_by_slow_path(condition: Any, t: Any, e: Any, name: str | None) -> tf.Tensor:
    """Run `tf.where` eagerly, through `RUNNING_AN_OP`."""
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


def saves_after(callback: Any, batch: int) -> bool:
    """Whether a Keras callback that saves every few batches would now. It counts the batch."""
    return bool(callback._should_save_on_batch(batch))


def parts_of_dataset(dataset: Any) -> list[Any]:
    """Return a dataset and all that it is made from. A reader of files is made from their names."""
    names = getattr(dataset, "_filenames", None)
    inputs = [names] if isinstance(names, tf.data.Dataset) else dataset._inputs()
    return [dataset, *(part for each in inputs for part in parts_of_dataset(each))]


def slices_in(dataset: Any) -> list[tf.Tensor] | None:
    """Return the tensors of a dataset from `from_tensor_slices`, no tensors for a step, and else None."""
    if isinstance(dataset, from_tensor_slices_op._TensorSliceDataset):
        return list(dataset._tensors)
    return (
        [] if dataset._inputs() or isinstance(getattr(dataset, "_filenames", None), tf.data.Dataset) else None
    )


def forget_traces(function: tf.types.experimental.PolymorphicFunction) -> None:
    """Have a `tf.function` traced anew."""
    function._function_cache.clear()


def contents_of(layer: Any) -> tuple[list[Any], list[Any]]:
    """Return a Keras layer's own weights, and the layers directly below it."""
    inner = layer.layers if hasattr(layer, "_functional") else layer._flatten_layers(False, False)
    return [*layer._trainable_variables, *layer._non_trainable_variables], list(inner)


def global_seed_generator() -> Any:
    """Return the generator of Keras's unseeded random functions, or None if none has been called."""
    return global_state.get_global_attribute("global_seed_generator")


def set_global_seed_generator(generator: Any) -> None:
    """Replace that generator."""
    global_state.set_global_attribute("global_seed_generator", generator)


def rate_of(optimizer: Any) -> Any:
    """Return an optimizer's learning rate as it holds it: a variable, a schedule or a function."""
    return optimizer._learning_rate


def counter_of(optimizer: Any) -> Any:
    """Return the variable that counts an optimizer's calls."""
    return optimizer._iterations


Saveable: Any = keras_saveable.KerasSaveable
"""What has a group of its own in a Keras weight file."""


def saved_attributes(saveable: Any) -> Iterator[tuple[str, Any]]:
    """Yield the attributes in which Keras looks for more to save, in its order."""
    return saving_lib._walk_saveable(saveable)


def snake_case(name: str) -> str:
    """Return the name of a class as a Keras weight file spells it."""
    return naming.to_snake_case(name)


def unbuilt_state(optimizer: Any) -> Any:
    """Return a function that takes an optimizer back to before it was built."""
    tracker, names = optimizer._tracker, dict(vars(optimizer))
    stores = {name: list(store) for name, (_, store) in tracker.config.items()}
    held = [(x, list(x.items())) for x in names.values() if isinstance(x, dict)]

    def restore() -> None:
        if not optimizer.built:
            return
        tracker.unlock()
        for name, (_, store) in tracker.config.items():
            for variable in list(store)[len(stores[name]) :]:
                tracker.untrack(variable)
        for name in vars(optimizer).keys() - names.keys():
            delattr(optimizer, name)
        vars(optimizer).update(names)
        for mapping, items in held:
            for key in mapping.keys() - dict(items).keys():
                del mapping[key]

    return restore
