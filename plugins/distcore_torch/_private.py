"""Every use of PyTorch's private names."""

import datetime
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

Function = TypeVar("Function", bound=Callable[..., Any])


def untraced(function: Function) -> Function:
    """Keep torch.compile out of a function and all that it calls.

    `torch.compiler.disable` would import the compiler, which takes seconds, and add time to every call.
    """
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    vars(function)["_torchdynamo_disable"] = True
    return function


def backward_id() -> int:
    """Return the number of the running backward pass. A pass nested in another has its own."""
    return int(torch._C._current_graph_task_id())


def after_backward(callback: Callable[[], None]) -> None:
    """Call a function when the running backward pass ends. If the pass fails, it is dropped uncalled."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def running_node() -> Any:
    """Return the autograd node that this thread is inside, or None."""
    return torch._C._current_autograd_node()


def borrows_memory(gradient: torch.Tensor) -> bool:
    """Whether other tensors use the memory of a dense gradient that the program did not make as a view.

    Autograd gives a parameter the memory of an incoming gradient, even if another branch also received it.
    """
    storage = gradient.untyped_storage()
    owners = 2  # The gradient, and the storage's Python object.
    return bool(torch._C._storage_Use_Count(storage._cdata) > owners and not gradient._is_view())


def nccl_group(store: dist.Store, index: int, size: int, timeout: datetime.timedelta) -> Any:
    """Return an NCCL group, which connects at its first collective."""
    options = dist.ProcessGroupNCCL.Options()
    options._timeout = timeout
    return dist.ProcessGroupNCCL(store, index, size, options)


def all_gather_into(group: Any, output: torch.Tensor, tensor: torch.Tensor) -> dist.Work:
    """Start gathering vectors into one."""
    return group._allgather_base(output, tensor)


def reduce_scatter_into(group: Any, output: torch.Tensor, tensor: torch.Tensor, op: Any) -> dist.Work:
    """Start reducing a vector, of which each member keeps a part."""
    options = dist.ReduceScatterOptions()
    options.reduceOp = op
    return group._reduce_scatter_base(output, tensor, options)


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
    world = c10d._world
    world.pg_map[group] = config, store
    world.pg_names[group] = group.group_name
    world.pg_backend_config[group] = str(dist.BackendConfig(dist.Backend(config)))
    world.pg_group_ranks[group] = {rank: index for index, rank in enumerate(ranks)}
    world.pg_to_tag[group] = f"ptd:{name}"
    world.tags_to_pg[f"ptd:{name}"] = [group]
    torch._C._distributed_c10d._register_process_group(group.group_name, group)
    return group


def set_apart(mesh: Any, label: str) -> None:
    """Make a new DeviceMesh unequal to those without this label. DTensor's caches mix up equal meshes."""
    mesh._thread_id = label


def split_of(placement: Any) -> tuple[int, int]:
    """Return a shard's dimension, and of how many pieces it takes a part: 1 unless it is strided."""
    return placement.dim, getattr(placement, "split_factor", 1)
