"""The private names of PyTorch that distcore calls. What it changes is listed in `patches`."""

import datetime
import functools
from collections.abc import Callable, Mapping, Sequence
from operator import attrgetter
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d
from torch.distributed import rpc
from torch.nn.modules import module as modules
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from distcore_torch import patches

Function = TypeVar("Function", bound=Callable[..., Any])


_frames = torch._C._dynamo.eval_frame


def untraced(function: Function) -> Function:
    """Keep torch.compile out of a function and all that it calls."""
    vars(function)["_torchdynamo_disable"] = True
    return uncompiled(function, _frames._FrameAction.SKIP)


def uncompiled(function: Function, callees: Any = _frames._FrameAction.DEFAULT) -> Function:
    """Have torch.compile skip a function, and start with the functions that it calls."""
    strategy = _frames._FrameExecStrategy(_frames._FrameAction.SKIP, callees)
    patches.SKIP_FRAMES.find()(function.__code__, strategy)
    return function


backward_id: Callable[[], int] = torch._C._current_graph_task_id
"""Return the number of the running backward pass, or -1. A pass nested in another has its own."""
after_backward = torch.autograd.Variable._execution_engine.queue_callback
"""Call a function when the running backward pass ends. If the pass fails, it is dropped uncalled."""
running_node = torch._C._current_autograd_node
"""Return the autograd node that this thread is inside, or None."""


def borrows_memory(gradient: torch.Tensor) -> bool:
    """Whether other tensors use the memory of a dense gradient that the program did not make as a view.

    Autograd gives a parameter the memory of an incoming gradient, even if another branch also received it.
    """
    storage = gradient.untyped_storage()
    owners = 2  # The gradient, and the storage's Python object.
    return bool(torch._C._storage_Use_Count(storage._cdata) > owners and not gradient._is_view())


is_view = torch.Tensor._is_view
is_mutable = attrgetter("_schema.is_mutable")
"""Return whether an operator changes an argument."""


def nccl_group(store: dist.Store, index: int, size: int, timeout: datetime.timedelta) -> Any:
    """Return an NCCL group that has yet to connect."""
    options = dist.ProcessGroupNCCL.Options()
    options._timeout = timeout
    return dist.ProcessGroupNCCL(store, index, size, options)


ALL_GATHER_INTO, REDUCE_SCATTER_INTO = "_allgather_base", "_reduce_scatter_base"
"""A group's methods for those collectives on single vectors."""


def find_group(name: str) -> dist.ProcessGroup | None:
    """Return the group that `register_group` made under a name, if it still exists."""
    return next((group for group, known in c10d._world.pg_names.items() if known == name), None)


def register_group(
    name: str, store: dist.Store, ranks: Sequence[int], backends: Mapping[str, Any]
) -> dist.ProcessGroup:
    """Make connected backends, by device type, into a group that `torch.distributed` knows.

    `new_group` sorts the ranks. It also names a group by how many came before, on which ranks disagree once
    some have made a group without the others.
    """
    kinds = {"cpu": dist.ProcessGroup.BackendType.GLOO, "cuda": dist.ProcessGroup.BackendType.NCCL}
    group = dist.ProcessGroup(store, ranks.index(dist.get_rank()), len(ranks))
    for device_type, backend in backends.items():
        group._register_backend(torch.device(device_type), kinds[device_type], backend)
    group._set_default_backend(kinds["cuda" if "cuda" in backends else "cpu"])
    group._set_group_name(c10d.GroupName(name))
    config = "cpu:gloo,cuda:nccl" if "cuda" in backends else "gloo"
    world = patches.PROCESS_GROUPS.find()
    world.pg_map[group] = config, store
    world.pg_names[group] = group.group_name
    world.pg_backend_config[group] = str(dist.BackendConfig(dist.Backend(config)))
    world.pg_group_ranks[group] = {rank: index for index, rank in enumerate(ranks)}
    world.pg_to_tag[group] = f"ptd:{name}"
    world.tags_to_pg[f"ptd:{name}"] = [group]
    torch._C._distributed_c10d._register_process_group(group.group_name, group)
    return group


def rpc_options(**options: Any) -> Any:
    """Return options for plain TCP. TensorPipe's shared memory keeps a core spinning in every process."""
    return rpc.TensorPipeRpcBackendOptions(_transports=["uv"], _channels=["basic"], **options)


def set_apart(mesh: Any, label: str) -> None:
    """Make a new DeviceMesh unequal to those without this label. DTensor's caches mix up equal meshes."""
    patches.MESH_EQUALITY.find()
    mesh._thread_id = label


def split_of(placement: Any) -> tuple[int, int]:
    """Return a shard's dimension, and of how many pieces it takes a part: 1 unless it is strided."""
    return placement.dim, getattr(placement, "split_factor", 1)


# Tensors and modules

BatchNorm = torch.nn.modules.batchnorm._BatchNorm
DispatchMode: Any = TorchDispatchMode
CONVERT = torch.ops.aten._to_copy.default
without_torch_function = torch._C.DisableTorchFunctionSubclass
NO_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl
ITEM = "_local_scalar_dense"
may_hook_saved_tensors = torch._C._autograd._saved_tensors_hooks_is_enabled
map_only, map_leaves = pytree.tree_map_only, pytree.tree_map
wrapper_subclass, as_subclass = torch.Tensor._make_wrapper_subclass, torch.Tensor._make_subclass
"""Make a tensor of a subclass: without values of its own, or over another's memory but not as a view."""
data_of, set_data = torch._C.TensorBase.data.__get__, torch._C.TensorBase.data.__set__
grad_of, set_grad = torch._C.TensorBase.grad.__get__, torch._C.TensorBase.grad.__set__
"""Read and assign those attributes, whatever a subclass or a patch makes of that."""
share_memory = torch._C._is_alias_of
lazy_clone, is_copy_on_write = torch._lazy_clone, torch._C._is_cow_tensor
"""Make a copy that shares a tensor's memory until a write, and ask whether none has been asked for since."""
name_of: Callable[[Any], str] = attrgetter("_opname")
"""Return an operator's name, without its namespace and overload."""
hook_tables = attrgetter("_backward_hooks", "_post_accumulate_grad_hooks")
"""Return a leaf's hooks for before and for after accumulation, each a dict or None."""
child_table, parameter_table = attrgetter("_modules"), attrgetter("_parameters")
"""Return the dicts in which a module looks up its children and its parameters."""
unsaved_buffers = attrgetter("_non_persistent_buffers_set")
"""Return the names of a module's own buffers that are no part of its state, such as caches."""
FUNCTION_APPLY = vars(torch._C._FunctionBase)["apply"]


def flatten(tree: Any) -> tuple[list[Any], Callable[[list[Any]], Any]]:
    """Return the leaves in the containers that PyTorch knows, and a function that rebuilds those."""
    leaves, structure = pytree.tree_flatten(tree)
    return leaves, structure.unflatten


def outline_of(tensor: torch.Tensor) -> torch.Tensor:
    """Return a meta tensor with the same shape, strides and offset."""
    shape, strides, offset = tensor.shape, tensor.stride(), tensor.storage_offset()
    extent = offset + sum(size * stride for size, stride in zip(shape, strides, strict=True)) + 1
    return torch.empty(extent, dtype=tensor.dtype, device="meta").as_strided(shape, strides, offset)


def without_memory(kind: Any, outline: torch.Tensor, device: torch.device) -> Any:
    """Return a tensor of a subclass that is laid out like a meta tensor, and has no values of its own."""
    geometry = outline.shape, outline.stride(), outline.storage_offset()
    return wrapper_subclass(kind, *geometry, dtype=outline.dtype, device=device)


def without_torch_dispatch(operator: Any, *args: Any, **kwargs: Any) -> Any:
    """Run an operator as if its tensors were ordinary."""
    with torch._C._DisableTorchDispatch():
        return operator(*args, **kwargs)


def written_arguments(operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """Return the arguments that an operator changes."""
    return [
        args[place] if place < len(args) else kwargs.get(each.name)
        for place, each in enumerate(operator._schema.arguments)
        if each.alias_info is not None and each.alias_info.is_write
    ]


def is_composite(operator: Any) -> bool:
    """Whether an operator is defined by others."""
    has_kernel = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, operator.name())
    return torch._C._dispatch_has_kernel(operator.name()) and has_kernel("CompositeImplicitAutograd")


def viewed(tensor: torch.Tensor) -> torch.Tensor:
    """Return the tensor of which this is a view, or else itself."""
    return tensor if tensor._base is None else tensor._base


def is_in_use(storage: torch.UntypedStorage) -> bool:
    """Whether any tensor has this storage."""
    return bool(torch._C._storage_Use_Count(storage._cdata) > 1)


def shard_of(tensor: Any) -> Any:
    """Return a DTensor's own local tensor, outside autograd. Anything else is returned as it is."""
    return getattr(tensor, "_local_tensor", tensor)


def arrived(local: Any) -> torch.Tensor:
    """Wait for a shard that, after one of DTensor's collectives, stands in for values still on their way."""
    return local.wait() if hasattr(local, "wait") else local


def dtensor_spec(mesh: Any, placements: Sequence[Any], outline: torch.Tensor) -> Any:
    """Return what a DTensor knows of its layout, for the shape, strides and dtype of a tensor."""
    from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

    return DTensorSpec(mesh, tuple(placements), TensorMeta(outline.shape, outline.stride(), outline.dtype))


def set_dtensor_data(tensor: Any, source: Any) -> None:
    """Do what assigning to `data` should: a DTensor's own leaves the shard as it was."""
    set_data(tensor, source)
    tensor._local_tensor, tensor._spec = source._local_tensor, source._spec


def set_hook_tables(tensor: torch.Tensor, before: Any, after: Any) -> None:
    """Replace the dicts of `hook_tables`."""
    for patch, table in zip(patches.TENSOR_HOOKS, (before, after), strict=True):
        patch.find().__set__(tensor, table)


def is_capturing() -> bool:
    """In a leaf's hook, whether `torch.autograd.grad` is about to return the gradient, not accumulate it."""
    try:
        return not torch._C._will_engine_execute_node(running_node())
    except RuntimeError:
        return True


def saved_tensor_hooks() -> Any:
    """Return the pack and unpack hooks that are in force, or None."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False)


def has_load_hook(module: torch.nn.Module, hook: Callable[..., Any]) -> bool:
    """Whether a function runs before the module loads a state dict."""
    return any(getattr(each, "hook", None) is hook for each in module._load_state_dict_pre_hooks.values())


def set_parameter_table(module: torch.nn.Module, table: dict[str, Any]) -> None:
    """Replace the dict of `parameter_table`."""
    patches.PARAMETER_TABLE.find()
    module._parameters = table


def argument_names(operator: Any) -> list[str]:
    """Return the names of the arguments of an operator that a `DispatchMode` is given."""
    return [argument.name for argument in operator._schema.arguments]


def plain_path(path: str) -> str:
    """Return a dotted path without the wrappers that torch.compile puts around modules."""
    return ".".join(part for part in path.split(".") if part != "_orig_mod")


def sparse_parts(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return a COO tensor's indices and values as they are stored, without merging repeated indices."""
    return tensor._indices(), tensor._values()


def version(tensor: torch.Tensor) -> int:
    """Return how many times a tensor has been changed in place, other than through ``data``."""
    return 0 if tensor.is_inference() else int(tensor._version)


def nccl_all_reduce(inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor], op: str) -> None:
    """Reduce among one process's GPUs. The operations are numbered as NCCL numbers them."""
    torch.cuda.nccl.all_reduce(inputs, outputs, {"sum": 0, "max": 2, "min": 3}[op])


def has_own_loading(layer: torch.nn.Module) -> bool:
    """Whether a layer has code of its own that sees a state dict before PyTorch copies from it."""
    if isinstance(layer, torch.nn.modules.batchnorm._NormBase):  # Its code only upgrades old state dicts.
        return False
    is_overridden = type(layer)._load_from_state_dict is not torch.nn.Module._load_from_state_dict
    return is_overridden or bool(layer._load_state_dict_pre_hooks)


def versions_of(state: Any) -> Any:
    """Return the versions of the layers that a state dict has beside its entries."""
    return getattr(state, "_metadata", None)


def with_versions(state: Any, versions: Any) -> Any:
    """Give a state dict what `versions_of` returned for another."""
    state._metadata = versions
    return state


def set_workers_running(loader: Any, running: bool) -> None:
    """Start or stop the persistent workers of a loader."""
    patches.LOADER_WORKERS.find()
    if not running:
        loader._iterator = None
    elif loader._iterator is None:
        iter(loader)


# Batches

set_compiler = _frames.set_eval_frame
"""Install the hook through which torch.compile sees Python's calls, or None, and return the one before."""
legacy_reduction = torch.nn._reduction.legacy_get_string
outside_transforms = torch._C._DisableFuncTorch
is_in_transform = torch._C._are_functorch_transforms_active


def count_as_compiled() -> None:
    """Keep ``fullgraph=True`` from reporting that a call compiled nothing."""
    if (count := getattr(_frames, "set_fullgraph_compiled_frame_count", None)) and (before := count(-1)) >= 0:
        count(before + 1)


def constant_node(value: int) -> Any:
    """Return what a `torch.SymInt` holds to stand for a known number."""
    from torch.fx.experimental._constant_symnode import ConstantIntNode

    return ConstantIntNode(value)


def innermost_mode() -> Any:
    """Return the function mode that was entered last, if there is one."""
    depth = torch._C._len_torch_function_stack()
    return torch._C._get_function_stack_at(depth - 1) if depth else None


def module_hook_tables(module: torch.nn.Module | None) -> list[dict[int, Any]]:
    """Return the dicts with the hooks around a module's calls or, for None, around every module's."""
    names = ("forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks")
    return [
        getattr(module, f"_{name}") if module is not None else getattr(modules, f"_global_{name}")
        for name in names
    ]


_EMPTY_MODULE = frozenset(vars(torch.nn.Module()))


def is_bookkeeping(name: str) -> bool:
    """Whether every module has an attribute of this name."""
    return name in _EMPTY_MODULE


def has_setup_context(function: Any) -> bool:
    """Whether a custom autograd function's ``forward`` goes without the context."""
    return bool(torch.autograd.function._is_setup_context_defined(function.setup_context))


unseen = torch._C.DisableTorchFunction
"""A scope in which neither function modes nor subclasses see calls."""
without_mode = torch.overrides._pop_mode_temporarily
"""A scope without the function mode that was entered last."""
