"""Everything that distcore changes in PyTorch, and why. Tested on PyTorch 2.13 and 2.14.

Each entry is checked before its first use, so a release in which a target has changed raises `BackendError`.
The code that a patch runs is beside its feature. Private names that are only called are in `_private`.
"""

import torch

from distcore.backend import Patch

SINCE_2_14 = torch.__version__ >= (2, 14)

# Replaced for the whole process

CHECKPOINT = Patch(
    f"torch.utils.checkpoint:_checkpoint_without_reentrant_generator{'_impl' if SINCE_2_14 else ''}",
    "A recomputation must have the scopes of the forward pass, and see a batch as that did.",
    parameters="fn args kwargs" if SINCE_2_14 else "fn preserve_rng_state",
    used_by=f"torch.utils.checkpoint:{'_checkpoint_impl' if SINCE_2_14 else 'checkpoint'}",
)
REENTRANT_CHECKPOINT = Patch(
    "torch.utils.checkpoint:CheckpointFunction.forward",
    "A recomputation must have the scopes of the forward pass.",
    parameters="ctx run_function",
)

# Replaced for the whole process on a GPU, and anywhere while a runtime that has made a feed is open

RUN_BACKWARD = Patch(
    "torch.autograd:_engine_run_backward",
    "A backward pass that fails must have ended on the GPU's thread before the program goes on. And backward "
    "passes show a feed which of its batches have been trained on.",
    used_by="torch.autograd:backward",
)

# Replaced for the whole process, in a job of several ranks

FUNCTION_APPLY = Patch(
    f"torch.autograd.function:{'Function' if SINCE_2_14 else '_SingleLevelFunction'}.apply",
    "Custom autograd functions ignore __torch_function__, and would lose a batch's gradient.",
    used_by=None if SINCE_2_14 else "torch.autograd.function:Function.apply",
)
BACKWARD_HOOKS = Patch(
    "torch.utils.hooks:BackwardHook._apply_on_tensors",
    "A module's backward hooks must get the gradients of whole batches.",
    parameters="self fn args",
    used_by="torch.utils.hooks:BackwardHook.setup_input_hook",
)
SAVE = Patch(
    "torch.serialization:_save",
    "torch.load would refuse a batch's size, which is a subclass of int.",
    parameters="obj",
    used_by="torch.serialization:save",
)
SCRIPT_CALLS = [
    Patch(f"torch._C:{kind}.__call__", "TorchScript ignores __torch_function__, and needs the gathered rows.")
    for kind in ("ScriptFunction", "ScriptMethod")
]
COMPILE_FRAME = Patch(
    "torch._dynamo.convert_frame:CatchErrorsWrapper.__call__",
    "Code that has whole batches must run eagerly.",
    parameters="self frame",
)
COMPILE = Patch("torch:compile", "The compiler is slow to import, so it is patched at its first use.")
ALL_REDUCE, REDUCE = (
    Patch(
        f"torch.distributed:{name}", "A sum of the whole batch's numbers must be refused.", parameters=first
    )
    for name, first in (
        ("all_reduce", "tensor op group async_op"),
        ("reduce", "tensor dst op group async_op"),
    )
)
GATHER_OBJECT = Patch(
    "torch.distributed:all_gather_object",
    "A gather of the whole batch's rows must be refused.",
    parameters="object_list obj",
)
PARAMETER_DATA = Patch("torch.nn:Parameter.data", "A change through .data may make replicas differ.")
PARAMETER_GRAD = Patch("torch.nn:Parameter.grad", "Using a gradient before it is averaged must raise.")
RANDOM_SAMPLER = Patch(
    "torch.utils.data:RandomSampler.__iter__",
    "Ranks that each take a share of a shuffling DataLoader need the same order.",
    parameters="self",
)

# Registered or extended for the whole process

CPU_COLLECTIVES = {
    name: Patch(f"torch:ops._c10d_functional.{name}.default", "DTensor's collectives use shared memory.")
    for name in ("all_reduce", "all_reduce_", "all_gather_into_tensor", "reduce_scatter_tensor")
}
DATA_ASSIGNMENT = Patch(
    "torch:ops.aten._has_compatible_shallow_copy_type.default",
    "Assigning a sharded parameter to an ordinary tensor's .data must raise, not crash the process.",
)
FOREACH_TYPES = [
    Patch(f"{module}:_foreach_supported_types", "Optimizers and clipping must batch sharded parameters.")
    for module in ("torch.optim.optimizer", "torch.utils._foreach_utils")
]
PROCESS_GROUPS = Patch(
    "torch.distributed.distributed_c10d:_world",
    "new_group sorts its ranks, and a mesh's groups need the mesh's order.",
    used_by="torch.distributed.distributed_c10d:get_process_group_ranks",
)
SKIP_FRAMES = Patch(
    "torch._C._dynamo:eval_frame.set_code_exec_strategy",
    "torch.compile must skip distcore's functions, and torch.compiler.disable is slow to import.",
)

# Changed on single objects. Where that is an attribute of the instance, the target is the code that reads it.

FORWARD = Patch(
    "torch.nn:Module.forward",
    "A distributed module's forward is wrapped, and its __getstate__ leaves the wrapper out of copies.",
    used_by="torch.nn:Module._call_impl",
)
PARAMETER_TABLE = Patch(
    "torch.nn:Module.__getattr__",
    "A sharded module's _parameters is replaced by a dict that gathers them for its forward.",
)
TENSOR_HOOKS = [
    Patch(f"torch:Tensor.{name}", "Hooks on a distributed parameter must get the averaged gradient.")
    for name in ("_backward_hooks", "_post_accumulate_grad_hooks")
]
TENSOR_CLASS = Patch(
    "torch:Tensor.__torch_function__",
    "A parameter that sharding replaces, and a result of the whole batch, get a subclass as their __class__.",
    parameters="func types args kwargs",
)
MESH_EQUALITY = Patch(
    "torch.distributed.device_mesh:DeviceMesh.__eq__",
    "DTensor's caches mix up equal meshes whose groups differ, so such a mesh gets its own _thread_id.",
)
LOADER_WORKERS = Patch(
    "torch.utils.data:DataLoader._get_iterator",
    "A DataLoader's _iterator is dropped on resuming, and its workers are shown the program's own dataset.",
    used_by="torch.utils.data:DataLoader.__iter__",
)
