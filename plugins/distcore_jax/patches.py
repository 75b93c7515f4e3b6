"""Everything that distcore changes in JAX and the libraries around it, and why.

Tested on JAX 0.10.2 and Flax 0.12. The targets in JAX were also compared with the source of 0.10.0, 0.11.0
and 0.12.1. The code that a patch runs is beside its feature, and `_private` has the private API that is only
called.
"""

from distcore.backend import Patch

_ARRAY, _TRACER = "jax._src.array:ArrayImpl", "jax._src.core:Tracer"
_ORBAX = "orbax.checkpoint._src.handlers.base_pytree_checkpoint_handler:BasePyTreeCheckpointHandler"

# When a job has several processes.

CPU_CLIENT = Patch(
    "jax._src.xla_bridge:register_backend_factory",
    "The CPU backend is registered again, so that gloo listens on the job's address.",
    parameters="name factory priority fail_quietly",
)
REDUCE_SCATTER = Patch(
    "jax._src.lax.parallel:reduce_scatter_p",
    "On CPUs it is compiled as a sum and a slice, because gloo's own sometimes gives a wrong sum.",
)
COORDINATION_CLIENT = Patch(
    "jax._src.distributed:global_state.client",
    "It is dropped at exit without disconnecting, which would wait for ranks that may be gone.",
)
LOWERING = Patch(
    "jax._src.interpreters.mlir:lower_jaxpr_to_module",
    "Its stack frame is read, to tell whether a whole program keeps shared-memory calls in order.",
    parameters="module_name jaxpr",
)

# When a job has several devices. Those for calls and derivatives also show a feed the backward passes.

_CALLS = "Compiled calls are checked for values that differ between ranks, and for padding."
TRACE_CALL = Patch(
    "jax._src.pjit:_infer_params", _CALLS, parameters="fun ji args kwargs", used_by="jax._src.pjit:_cpp_pjit"
)
RUN_CALL = Patch(
    "jax._src.pjit:_pjit_call_impl_python",
    _CALLS,
    parameters="args jaxpr",
    used_by="jax._src.pjit:_run_python_pjit",
)
DISPATCH_CACHES = [
    Patch(f"jax._src.pjit:_cpp_pjit_cache_{name}", "It is cleared when calls must be checked again.")
    for name in ("fun_only", "explicit_attributes")
]
AFTER_A_CALL = Patch(
    "jax._src.api:_post_hook_state",
    "A step's parameters are noted, so that ranks can compare those of the last one.",
    used_by="jax._src.api:_update_debug_special_thread_local",
)
LOWER = Patch("jax.stages:Traced.lower", _CALLS, parameters="self")
COMPILE = Patch("jax.stages:Lowered.compile", _CALLS, parameters="self")
RUN_EXECUTABLE = Patch("jax.stages:Compiled.__call__", _CALLS, parameters="self args kwargs")
_DERIVATIVES = "A derivative by distributed parameters is checked for values that differ between ranks."
JVP = Patch("jax._src.api:_jvp", _DERIVATIVES, parameters="fun primals tangents", used_by="jax._src.api:jvp")
LINEARIZE = Patch(
    "jax._src.interpreters.ad:linearize",
    _DERIVATIVES,
    parameters="traceable",
    used_by="jax._src.api:linearize",
)
PULL_BACK = Patch("jax._src.api:VJP.__call__", _DERIVATIVES, parameters="self out_ct")
PUSH_FORWARD = Patch(
    "jax._src.api:_lift_linearized", _DERIVATIVES, parameters="jaxpr", used_by="jax._src.api:linearize"
)
_TOTALS = "Reading a number of the whole batch is noted, so that it is not summed over ranks."
READ_VALUES = [
    Patch(f"{_ARRAY}.{name}", _TOTALS) for name in ("__float__", "__int__", "item", "tolist", "__array__")
]
READ_LENGTH, READ_SHAPE = (Patch(f"{_ARRAY}.{name}", _TOTALS) for name in ("__len__", "shape"))
BATCH_NORMS = [
    Patch(
        f"flax.{library}:BatchNorm.__call__",
        "Padded rows are left out of the statistics.",
        parameters="self x use_running_average mask",
    )
    for library in ("linen", "nnx")
]

# When a plan splits an NNX model.

NNX_VARIABLE = Patch(
    "flax.nnx:Variable.set_raw_value",
    "Each variable's class is swapped for a subclass that knows its layout.",
    parameters="self value _unsafe_bypass_check",
)
NNX_OPTIMIZER = Patch(
    "flax.nnx:Optimizer.__init__",
    "An optimizer that is made after distribute gets its state split like the parameters.",
    parameters="self model tx",
)

# When a parameter is stored with padding.

_SIZES = "A padded leaf reports its true size."
SHAPES, SIZES, LENGTHS = (
    [Patch(f"{kind}.{name}", _SIZES) for kind in (_ARRAY, _TRACER)] for name in ("shape", "size", "__len__")
)
TYPEOF = Patch("jax:typeof", _SIZES, parameters="x")
RESULT_SHAPES = Patch("jax.stages:Traced.out_info", _SIZES, used_by="jax:eval_shape")
DCE_RULES = Patch(
    "jax._src.interpreters.partial_eval:dce_rules",
    "A rule is added, so that a traced program keeps the record of each size that was read.",
)
_OPERANDS = "A padded leaf may be used as if it had its true shape."
RESHAPE = Patch(
    "jax._src.numpy.array_methods:_compute_newshape",
    _OPERANDS,
    parameters="arr newshape",
    used_by="jax._src.numpy.array_methods:_reshape",
)
ARRAY_EQUAL = Patch("jax.numpy:array_equal", _OPERANDS, parameters="a1 a2")
MAKE_LIKE = [
    Patch(
        f"jax.numpy:{name}_like", "An array that is made like a padded leaf has padding too.", parameters="a"
    )
    for name in ("zeros", "ones", "full")
]

# From `dc.init` on. A library is patched once the program has imported it.

_COPIES = "Padding is left out of copies on the host and of files."
COPY_TO_HOST = [
    Patch(f"{_ARRAY}.{name}", _COPIES)
    for name in ("__array__", "tolist", "tobytes", "__reduce__", "__iter__")
]
ALLGATHER = Patch(
    "jax.experimental.multihost_utils:_handle_array_process_allgather",
    _COPIES,
    parameters="inp tiled",
    used_by="jax.experimental.multihost_utils:process_allgather",
)
ORBAX_SAVE = Patch(f"{_ORBAX}.async_save", _COPIES, parameters="self directory args")
ORBAX_RESTORE = Patch(f"{_ORBAX}.restore", _COPIES, parameters="self directory args")
SAFETENSORS = [
    Patch(
        f"safetensors.{library}:{name}",
        "Padded leaves are refused, or their padding would be saved.",
        used_by=f"safetensors.{library}:save_file",
    )
    for library, name in (("numpy", "_flatten"), ("flax", "_jnp2np"))
]
