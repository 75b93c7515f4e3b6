"""The private API of JAX and Flax that the plugin calls. `patches` lists what it changes."""

import contextlib
import ctypes
import functools
import os
import traceback
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import numpy as np
from jax._src import config, core, distributed, sharding_impls, source_info_util, xla_bridge
from jax._src.interpreters import mlir, partial_eval
from jax._src.lax import parallel
from jax._src.lib import _jax, utils

from distcore_jax import patches

_array_type = functools.lru_cache(maxsize=256)(core.ShapedArray)
"""JAX holds these weakly, and would build one anew for each result of a small collective."""


def call_after_fast_calls(hook: Callable[[Any, Any], None]) -> None:
    """Have each call that C++ dispatches give a hook its Python function, and its arguments and results.

    JAX has one such hook. `jax_debug_nans` takes it over while it is on, and gives it back.
    """

    def after_call(jitted: Any, *values: Any) -> None:
        hook(getattr(jitted, "_fun", None), values)

    state = patches.AFTER_A_CALL.find()
    state.set_global(state.get_global() or after_call)
    if state.value is None:  # This thread has been in a scope of that option.
        state.set_local(after_call)
    setters = types.SimpleNamespace(
        set_global=lambda other: state.set_global(other or after_call),
        set_local=lambda other: state.set_local(other or after_call),
    )
    patches.AFTER_A_CALL.install(lambda _: setters)


def backends_started() -> bool:
    """Whether JAX has fixed its devices."""
    return bool(xla_bridge.backends_are_initialized())


def coordination_client() -> Any:
    """Return this process's connection to JAX's coordination service."""
    return distributed.global_state.client


def forget_coordination_client() -> None:
    """Keep JAX from disconnecting when the program exits, which would wait for ranks that may be gone."""
    patches.COORDINATION_CLIENT.find()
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

    patches.CPU_CLIENT.find()("cpu", make_client, priority=0, fail_quietly=False)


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

    mlir.register_lowering(patches.REDUCE_SCATTER.find(), lower, platform="cpu")


def adopt(array: np.ndarray, sharding: Any, device: Any, committed: bool) -> jax.Array:
    """Do what `jax.device_put` does, several times faster and without narrowing 64-bit values."""
    aval = _array_type(array.shape, array.dtype)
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


def recorded_so_far(values: Iterable[Any]) -> tuple[list[Any], list[Any]]:
    """Return the variables or literals for some values in the program being recorded, and its equations."""
    trace = core.trace_ctx.trace
    tracers = [trace.to_jaxpr_tracer(value, source_info_util.current()) for value in values]
    return [tracer.val for tracer in tracers], trace.frame.get_eqns()


def scan_sizes(equation: Any) -> tuple[int, int]:
    """Return how many of a scan's inputs are constants, and how many of the next are carried."""
    if "ft_in" in equation.params:  # Later releases than JAX 0.10 have this.
        constants, carry, _ = equation.params["ft_in"].unpack()
        return len(constants), len(carry)
    return equation.params["num_consts"], equation.params["num_carry"]


def concrete_value(tensor: jax.Array) -> jax.Array | None:
    """Return the array behind a value, which eager autodiff has and `jax.jit` has not."""
    value = core.to_concrete_value(tensor)
    if value is None or isinstance(value, jax.Array):
        return value
    with eagerly():  # Autodiff keeps a Python number or a NumPy array as it was given.
        return jax.device_put(value)


def program_being_lowered() -> Any:
    """Return the whole program's jaxpr to a lowering rule, or None if this JAX keeps it elsewhere."""
    name = patches.LOWERING.find().__name__
    for frame, _ in traceback.walk_stack(None):
        if frame.f_code.co_name == name:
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
    aval = _array_type(array.shape, array.dtype)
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
    """Return the types of the arguments and constants of the programs that are being recorded."""
    return (variable.aval for frame in _recordings() for variable in (*frame.invars, *frame.constvar_to_val))


def first_inputs() -> list[Any]:
    """Return the first variable of each program that is being recorded, by which its jaxpr can be known."""
    return [variable for frame in _recordings() for variable in frame.invars[:1]]


def value_behind(leaf: Any) -> Any:
    """Return the array that eager autodiff is tracing, and anything else as it is."""
    return core.to_concrete_value(leaf) if isinstance(leaf, core.Tracer) else leaf


def leaves(tree: Any) -> Iterator[Any]:
    """Yield the leaves of a pytree, and those of the flattened trees that JAX passes around inside."""
    for leaf in jax.tree.leaves(tree):
        yield from leaf if hasattr(leaf, "unflatten") and isinstance(leaf, Iterable) else [leaf]


def argument_names(program: Any) -> list[str]:
    """Return a distinct name for each input of a jitted function's jaxpr."""
    names = program.jaxpr.debug_info.arg_names or ()
    is_named = len(set(names)) == len(program.in_avals)
    return list(names) if is_named else [f"number {i}" for i in range(len(program.in_avals))]


def innermost(tracer: Any) -> Any:
    """Return the array, or the value in a program being recorded, behind all other transformations."""
    while isinstance(tracer, core.Tracer) and not isinstance(tracer, partial_eval.DynamicJaxprTracer):
        tracer = getattr(tracer, "primal" if hasattr(tracer, "primal") else "val", None)
    return tracer


def record_on(tracer: Any, primitive: Any) -> None:
    """Apply a primitive to a value in the program that defines it, so that no inner one closes over it."""
    if isinstance(inner := innermost(tracer), core.Tracer) and is_live(inner):
        with core.set_current_trace(inner._trace):
            primitive.bind(inner)


def is_library_function(program: Any) -> bool:
    """Whether a jaxpr is that of one of JAX's own jitted functions, such as `jax.numpy.mean`."""
    source = program.jaxpr.debug_info.func_filename
    return not source or source.startswith(os.path.dirname(jax.__file__) + os.sep)


def is_own_function(program: Any) -> bool:
    """Whether a jaxpr is that of one of this plugin's functions."""
    return (program.jaxpr.debug_info.func_filename or "").startswith(os.path.dirname(__file__) + os.sep)


def cuts_into_shards(program: Any) -> bool:
    """Whether a jaxpr is the one with which JAX spreads an array from one device over several."""
    return bool(program.jaxpr.debug_info.func_name == "_multi_slice")


def hide_from_source_lines(folder: str) -> None:
    """Keep JAX, which names the first frame outside its own files, from naming these as an operation's."""
    source_info_util.register_exclusion(folder)


def forget_dispatches() -> None:
    """Have the next call of every jitted function go through Python. Nothing is compiled again."""
    for cache in patches.DISPATCH_CACHES:
        cache.find().clear()


def is_under_staging() -> bool:
    """Whether any enclosing transformation records a program, as `jax.jit` around `jax.grad` does."""
    return core.trace_ctx.trace is not core.eval_trace and bool(_recordings())


def overwrite(kind: Any, variable: Any, value: Any) -> None:
    """Set an NNX variable as its base class `kind` does, even from another level of tracing."""
    kind.set_raw_value(variable, value, _unsafe_bypass_check=True)


def _recordings() -> list[Any]:
    return [trace.frame for trace in _traces() if isinstance(trace, partial_eval.DynamicJaxprTrace)]


def _traces() -> Iterator[Any]:
    """Yield the active transformations, innermost first."""
    trace = core.trace_ctx.trace
    while trace is not None:
        yield trace
        trace = getattr(trace, "parent_trace", None)
