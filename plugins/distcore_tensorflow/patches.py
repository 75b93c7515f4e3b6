"""Every patch of TensorFlow. They were tested on TensorFlow 2.22. `distcore_keras.patches` has Keras's."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from distcore.backend import Patch

_PYTHON = "tensorflow.python."
_FUNCTIONS = f"{_PYTHON}eager.polymorphic_function."
_OPS = f"{_PYTHON}ops."
_TENSOR = f"{_PYTHON}framework.ops:"
_TYPES = "tensorflow.core.function.polymorphism.function_type:"

# From the first `init`, for good

AUTOGRAPH_RULES = Patch(
    f"{_PYTHON}autograph.core.config:CONVERSION_RULES",
    "AutoGraph must not rewrite distcore's own code.",
    used_by=f"{_PYTHON}autograph.impl.conversion:is_allowlisted",
)
LEAVING_A_FUNCTION = Patch(
    f"{_FUNCTIONS}atomic_function:InterpolateRuntimeError.__exit__",
    "distcore's errors keep their types when they leave a tf.function.",
    parameters="self typ exc tb",
)
RETRYING_AN_OPERATOR = Patch(
    f"{_PYTHON}framework.override_binary_operator:hasattr",
    "After an error of distcore's, `x * y` must not go on to `y.__rmul__`, which may lose the gradient.",
    used_by=f"{_PYTHON}framework.override_binary_operator:override_binary_operator_helper",
)
"""The built-in function, as that module sees it. `_private` gives the module a name of its own for it."""

# From `init`

TRACING_TYPE = Patch(
    "tensorflow:Tensor.__tf_tracing_type__",
    "A tf.function is traced once for each layout or tag of its arguments.",
    parameters="self signature_context",
)
TYPING_AN_ARGUMENT = Patch(
    f"{_TYPES}_make_validated_mono_param",
    "Only the arguments of a tf.function may have types with layouts or tags.",
    parameters="name value kind type_context poly_type",
    used_by=f"{_TYPES}canonicalize_to_monomorphic",
)
STARTING_DTENSOR = Patch(
    "tensorflow.dtensor.python.api:reset_dtensor_device",
    "DTensor's calls have to return when they are done, so that errors surface at their line.",
    parameters="is_async",
    used_by="tensorflow.dtensor.python.api:_dtensor_device",
)
RUNNING_A_FUNCTION = Patch(
    f"{_FUNCTIONS}atomic_function:AtomicFunction.call_flat",
    "A function that communicates is checked before it runs, and updates an ordinary variable once.",
    parameters="self args",
    used_by=f"{_FUNCTIONS}concrete_function:ConcreteFunction._call_flat",
)
FEEDING_A_LOOPS_GRADIENT = Patch(
    f"{_OPS}while_v2:_resolve_grad_captures",
    "The gradient of a loop has to keep its place among the collectives.",
    used_by=f"{_OPS}while_v2:_WhileGrad",
)
TRACING_FOR_A_DATASET = Patch(
    f"{_PYTHON}data.ops.structured_function:StructuredFunctionWrapper.__init__",
    "Random draws in a dataset differ between ranks if it is a rank's own share.",
    parameters="self func transformation_name dataset",
)
_PASSES = "Shares of a shuffled dataset overlap unless all ranks have begun equally many passes over it."
BEGINNING_A_PASS = Patch(
    "tensorflow:data.Dataset._apply_debug_options",
    _PASSES,
    used_by=f"{_PYTHON}data.ops.iterator_ops:OwnedIterator._create_iterator",
)
PASSING_A_DATASET = Patch("tensorflow:data.DatasetSpec._to_components", _PASSES, parameters="self value")

# From `distribute` or the first batch

_GRADIENTS = "Gradients have to be those of one device."
GRADIENT, JACOBIAN, BATCH_JACOBIAN = (
    Patch(f"tensorflow:GradientTape.{name}", _GRADIENTS, parameters=f"self target {rest}")
    for name, rest in (
        ("gradient", "sources output_gradients unconnected_gradients"),
        ("jacobian", "sources"),
        ("batch_jacobian", "source"),
    )
)
GRAPH_GRADIENTS = tuple(
    Patch(f"tensorflow:{name}", _GRADIENTS, parameters="ys xs grad_ys")
    for name in ("gradients", "compat.v1.gradients")
)

# The same, with several processes

_OP_RULES = "An op on a sharded batch or on a DTensor may have to run in another way."
RUNNING_AN_OP_FAST = Patch(
    f"{_PYTHON}pywrap_tfe:TFE_Py_FastPathExecute", _OP_RULES, used_by=f"{_OPS}gen_math_ops:mat_mul"
)
"""Takes a context, an op's type and name, its inputs, and the names and values of its attributes in turn."""
TRACING_AN_OP = Patch(
    f"{_PYTHON}framework.op_def_library:_apply_op_helper",
    _OP_RULES,
    parameters="op_type_name name keywords",
    used_by=f"{_OPS}gen_math_ops:mat_mul",
)

_LOOKS_WHOLE = "A sharded batch shows the shape and the values of the whole batch."
EAGER_TENSOR = {
    name: Patch(f"{_TENSOR}EagerTensor.{name}", _LOOKS_WHOLE)
    for name in "shape _shape_tuple _numpy _copy __array__ __len__ __iter__ __repr__ __str__".split()  # noqa: SIM905
}
"""`_shape_tuple` serves a tensor's length, `_numpy` its values, and `_copy` serves `tf.identity`."""
TENSOR_BUFFER = Patch(f"{_TENSOR}EagerTensor", f"{_LOOKS_WHOLE} NumPy must not read its memory directly.")
TRACED_SHAPE = Patch(f"{_TENSOR}SymbolicTensor.shape", _LOOKS_WHOLE)
SETTING_A_SHAPE = Patch(f"{_TENSOR}SymbolicTensor.set_shape", _LOOKS_WHOLE, parameters="self shape")
TAKING_A_SHAPE = Patch(
    f"{_OPS}array_ops:shape_internal",
    _LOOKS_WHOLE,
    parameters="input name optimize out_type",
    used_by=f"{_OPS}array_ops:shape",
)

_TAGS = "Tensors keep their tags through functions, branches, loops and custom gradients."
FINDING_OR_TRACING = Patch(
    f"{_FUNCTIONS}tracing_compilation:_maybe_define_function",
    _TAGS,
    used_by=f"{_FUNCTIONS}tracing_compilation:trace_function",
)
TRACING_A_FUNCTION = Patch(
    f"{_PYTHON}framework.func_graph:func_graph_from_py_func",
    _TAGS,
    parameters="name python_func",
    used_by=f"{_FUNCTIONS}tracing_compilation:_create_concrete_function",
)
CAPTURING = Patch(f"{_PYTHON}framework.func_graph:FuncGraph.capture", _TAGS, parameters="self tensor")
CALLING_A_FUNCTION = Patch(f"{_FUNCTIONS}polymorphic_function:Function.__call__", _TAGS)
CALLING_A_TRACE = Patch(
    f"{_FUNCTIONS}concrete_function:ConcreteFunction._call_flat",
    _TAGS,
    parameters="self tensor_inputs captured_inputs",
    used_by=f"{_FUNCTIONS}tracing_compilation:call_function",
)
WRITING_A_VARIABLE = tuple(
    Patch(
        f"{_OPS}resource_variable_ops:ResourceVariable.{name}",
        "What one rank writes after training is not taken for replicas that have drifted apart.",
    )
    for name in ("assign", "assign_add", "assign_sub")
)
TRACING_A_COND = Patch(
    f"{_OPS}cond_v2:cond_v2", _TAGS, parameters="pred true_fn false_fn name", used_by=f"{_OPS}cond:cond"
)
TRACING_A_CASE = Patch(
    f"{_OPS}cond_v2:indexed_case",
    _TAGS,
    parameters="branch_index branch_fns",
    used_by=f"{_OPS}control_flow_switch_case:_indexed_case_helper",
)
TRACING_A_LOOP = Patch(
    f"{_OPS}while_v2:while_loop",
    _TAGS,
    parameters="cond body loop_vars shape_invariants",
    used_by=f"{_OPS}while_loop:while_loop",
)
CUSTOM_GRADIENTS = tuple(
    Patch(
        f"{_OPS}custom_gradient:_{mode}_mode_decorator",
        _TAGS,
        parameters="f args kwargs",
        used_by=f"{_OPS}custom_gradient:custom_gradient",
    )
    for mode in ("eager", "graph")
)
STARTING_A_TAPE, STOPPING_A_TAPE = (
    Patch(
        f"tensorflow:GradientTape.{name}",
        "tf.recompute_grad has to run the program's code on the batch as it ran the first time.",
        used_by=f"tensorflow:GradientTape.{user}",
    )
    for name, user in (("_push_tape", "__enter__"), ("_pop_tape", "__exit__"))
)
FORWARD_MODE = Patch(
    "tensorflow:autodiff.ForwardAccumulator.jvp",
    "Forward-mode derivatives of a sharded batch would be wrong, and are refused.",
    parameters="self primals",
)
MAP_FN, VECTORIZED_MAP = (
    Patch(f"tensorflow:{name}", "Each rank maps over its own rows.", parameters="fn elems")
    for name in ("map_fn", "vectorized_map")
)

# From the first sharded tensor, or a plan that splits

_RETRY = "An op that DTensor refuses is run again, with replicated or with whole inputs."
RUNNING_AN_OP = Patch(
    f"{_PYTHON}eager.execute:execute",
    _RETRY,
    parameters="op_name num_outputs inputs",
    used_by=f"{_OPS}gen_math_ops:mat_mul_eager_fallback",
)
REFUSING_AN_OP = Patch(
    f"{_TENSOR}raise_from_not_ok_status", _RETRY, parameters="e name", used_by=f"{_OPS}gen_math_ops:mat_mul"
)
"""If it returns instead of raising, the op goes on to `RUNNING_AN_OP`."""
FORMATTING = Patch(f"{_TENSOR}_EagerTensorBase.__format__", "A sharded loss prints as a number.")
READING_A_VARIABLE = Patch(
    f"{_OPS}resource_variable_ops:ResourceVariable._read_variable_op",
    "A variable gets another class and other storage in place, so that ties and references to it survive.",
    parameters="self no_copy",
    used_by=f"{_OPS}resource_variable_ops:ResourceVariable.read_value",
)


@contextlib.contextmanager
def wrapping(arounds: Mapping[Patch, Callable[..., Any]]) -> Iterator[None]:
    """Return a scope in which each target calls its ``around(original, ...)`` instead."""
    with contextlib.ExitStack() as stack:
        for patch, around in arounds.items():
            stack.enter_context(patch.wrapping(around))
        yield
