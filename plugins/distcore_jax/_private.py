"""Every use of the private API of JAX, Flax and the libraries that save their arrays."""

import contextlib
import ctypes
import functools
import os
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax._src import array, config, core, distributed, pjit, sharding_impls, source_info_util, xla_bridge
from jax._src.interpreters import mlir, partial_eval
from jax._src.lax import parallel
from jax._src.lib import _jax, utils

ORBAX_PYTREES = "orbax.checkpoint._src.handlers.base_pytree_checkpoint_handler"
"""The module of `BasePyTreeCheckpointHandler`, through which Orbax saves and restores every pytree."""
SAFETENSORS_INPUTS = {"safetensors.numpy": "_flatten", "safetensors.flax": "_jnp2np"}
"""The function of each module that first gets the dict of tensors to save."""
ConcreteArray: Any = array.ArrayImpl


def backends_started() -> bool:
    """Whether JAX has fixed its devices."""
    return bool(xla_bridge.backends_are_initialized())


def coordination_client() -> Any:
    """Return this process's connection to JAX's coordination service."""
    return distributed.global_state.client


def forget_coordination_client() -> None:
    """Keep JAX from disconnecting when the program exits, which would wait for ranks that may be gone."""
    state = distributed.global_state
    ctypes.pythonapi.Py_IncRef(ctypes.py_object((state.client, state.service)))  # Their destructors wait too.
    state.client = state.service = None


@contextlib.contextmanager
def without_native_warnings() -> Iterator[None]:
    """Return a scope in which XLA logs only errors, unless the user has asked it for more."""
    if os.environ.get("TF_CPP_MIN_LOG_LEVEL", "1") != "1" or jax.config.jax_logging_level not in (
        None,
        "NOTSET",
    ):
        yield
        return
    utils.absl_set_min_log_level(2)
    try:
        yield
    finally:
        utils.absl_set_min_log_level(1)


def bind_gloo(host: str) -> None:
    """Have gloo listen on one address. Left alone, it takes whatever the machine's name resolves to."""

    def make_client() -> Any:
        gloo = _jax.make_gloo_tcp_collectives(coordination_client(), hostname=host)
        return xla_bridge.make_cpu_client(gloo)

    xla_bridge.register_backend_factory("cpu", make_client, priority=0, fail_quietly=False)


def avoid_gloo_reduce_scatter() -> None:
    """Compile a reduce-scatter on CPUs as a sum and a slice. Gloo's own sometimes gives a wrong sum."""

    def sum_and_slice(
        x: Any, *, axis_name: Any, scatter_dimension: int, axis_index_groups: Any, axis_size: int, tiled: bool
    ) -> Any:
        index = jax.lax.axis_index(axis_name)
        if axis_index_groups is not None:
            index = jax.numpy.asarray(np.argsort(np.ravel(axis_index_groups)) % axis_size)[index]
        total = parallel.psum_p.bind(x, axes=axis_name, axis_index_groups=axis_index_groups)
        total = total[0] if parallel.psum_p.multiple_results else total
        size = x.shape[scatter_dimension] // axis_size
        part = jax.lax.dynamic_slice_in_dim(total, index * size, size, scatter_dimension)
        return part if tiled else part.squeeze(scatter_dimension)

    def lower(context: Any, x: Any, **params: Any) -> Any:
        with config._check_vma(False):
            return mlir.lower_fun(sum_and_slice, multiple_results=False)(context, x, **params)

    mlir.register_lowering(parallel.reduce_scatter_p, lower, platform="cpu")


def adopt(array: np.ndarray, sharding: Any, device: Any, committed: bool) -> jax.Array:
    """Do what `jax.device_put` does, several times faster and without narrowing 64-bit values."""
    aval = core.ShapedArray(array.shape, array.dtype)
    return _jax.batched_device_put(aval, sharding, [array], [device], committed, enable_x64=True)


def is_eager() -> bool:
    """Whether no transformation is active."""
    return bool(core.trace_state_clean())


def eagerly() -> contextlib.AbstractContextManager[Any]:
    """Return a scope in which operations on concrete arrays run at once, even while a program is recorded."""
    return core.eval_context()


def is_staging() -> bool:
    """Whether the innermost transformation records a program, as `jax.jit` and `jax.lax.scan` do."""
    return isinstance(core.trace_ctx.trace, partial_eval.DynamicJaxprTrace)


def concrete_value(tensor: jax.Array) -> jax.Array | None:
    """Return the array behind a value, which eager autodiff has and `jax.jit` has not."""
    value = core.to_concrete_value(tensor)
    if value is None or isinstance(value, jax.Array):
        return value
    with eagerly():  # Autodiff keeps a Python number or a NumPy array as it was given.
        return jax.device_put(value)


def program_being_lowered() -> Any:
    """Return the whole program's jaxpr to a lowering rule, or None if this JAX keeps it elsewhere."""
    for frame, _ in traceback.walk_stack(None):
        if frame.f_code.co_name == "lower_jaxpr_to_module":
            found = frame.f_locals.get("jaxpr")
            return getattr(found, "jaxpr", found)
    return None


def apply_equation(equation: Any, operands: list[Any]) -> list[Any]:
    """Evaluate one equation of a jaxpr."""
    primitive = equation.primitive
    with equation.ctx.manager:
        results = primitive.bind(*operands, **primitive.get_bind_params(equation.params))
    return list(results) if primitive.multiple_results else [results]


def uncommit(array: jax.Array) -> jax.Array:
    """Return the same buffer as an array that JAX may move, and so combine with global arrays."""
    aval = core.ShapedArray(array.shape, array.dtype)
    sharding = jax.sharding.make_single_device_sharding(*array.devices())
    return type(array)(aval, sharding, [array], committed=False, _skip_checks=True)


def is_off_mesh(sharding: Any) -> bool:
    """Whether this is the sharding of an ordinary array on one device."""
    return isinstance(sharding, sharding_impls.SingleDeviceSharding)


def device_order(sharding: Any) -> tuple[Any, ...]:
    """Return a sharding's devices in the order in which a compiled program numbers them."""
    return tuple(sharding._device_assignment)


def op_sharding(sharding: Any, ndim: int) -> Any:
    """Return XLA's message for any sharding. Its devices are positions in `device_order`."""
    return sharding._to_xla_hlo_sharding(ndim).to_proto()


def is_live(tracer: Any) -> bool:
    """Whether a traced value belongs to a transformation that is still running."""
    return any(trace is tracer._trace for trace in _traces())


def program_inputs() -> Iterator[Any]:
    """Yield the types of the arguments and constants of the programs that are being recorded."""
    for trace in _traces():
        if isinstance(trace, partial_eval.DynamicJaxprTrace):
            yield from (variable.aval for variable in (*trace.frame.invars, *trace.frame.constvar_to_val))


def first_inputs() -> list[Any]:
    """Return the first variable of each program that is being recorded, by which its jaxpr can be known."""
    traces = (trace for trace in _traces() if isinstance(trace, partial_eval.DynamicJaxprTrace))
    return [variable for trace in traces for variable in trace.frame.invars[:1]]


def value_behind(leaf: Any) -> Any:
    """Return the array that eager autodiff is tracing, and anything else as it is."""
    return core.to_concrete_value(leaf) if isinstance(leaf, core.Tracer) else leaf


def argument_names(program: Any) -> list[str]:
    """Return a distinct name for each input of a jitted function's jaxpr."""
    names = program.jaxpr.debug_info.arg_names or ()
    is_named = len(set(names)) == len(program.in_avals)
    return list(names) if is_named else [f"number {i}" for i in range(len(program.in_avals))]


def source_of(program: Any) -> str:
    """Return the file of a jaxpr's function, if it has one."""
    return program.jaxpr.debug_info.func_filename or ""


def is_library_function(program: Any) -> bool:
    """Whether a jaxpr is that of one of JAX's own jitted functions, such as `jax.numpy.mean`."""
    source = source_of(program)
    return not source or source.startswith(os.path.dirname(jax.__file__) + os.sep)


@functools.cache
def intercept_calls(trace: Callable[..., Any], run: Callable[..., Any]) -> None:
    """Wrap the two halves of a call of a jitted function that JAX has not cached in C++.

    `trace` gets a function that traces, and the arguments. `run` gets one that runs, the jaxpr and the flat
    arguments. It returns that function's answer, and whether to keep the call out of the cache.
    """
    infer, call = pjit._infer_params, pjit._pjit_call_impl_python

    def traced(function: Any, options: Any, args: Any, kwargs: Any) -> Any:
        return trace(lambda: infer(function, options, args, kwargs), (args, kwargs))

    def called(*args: Any, **params: Any) -> Any:
        answer, stays = run(lambda: call(*args, **params), params["jaxpr"], args)
        return (answer[0], None, *answer[2:]) if stays else answer

    pjit._infer_params, pjit._pjit_call_impl_python = traced, called
    # JAX names the first frame outside its own files as the source of an operation.
    source_info_util.register_exclusion(os.path.join(os.path.dirname(__file__), "guards"))
    source_info_util.register_exclusion(__file__)


def forget_dispatches() -> None:
    """Have the next call of every jitted function go through Python. Nothing is compiled again."""
    pjit._cpp_pjit_cache_fun_only.clear()
    pjit._cpp_pjit_cache_explicit_attributes.clear()


def is_under_staging() -> bool:
    """Whether any enclosing transformation records a program, as `jax.jit` around `jax.grad` does."""
    trace = core.trace_ctx.trace
    while trace is not None and not isinstance(trace, partial_eval.DynamicJaxprTrace):
        trace = getattr(trace, "parent_trace", None)
    return trace is not None


def overwrite(kind: Any, variable: Any, value: Any) -> None:
    """Set an NNX variable as its base class `kind` does, even from another level of tracing."""
    kind.set_raw_value(variable, value, _unsafe_bypass_check=True)


def _traces() -> Iterator[Any]:
    """Yield the active transformations, innermost first."""
    trace = core.trace_ctx.trace
    while trace is not None:
        yield trace
        trace = getattr(trace, "parent_trace", None)
