"""Every use of PyTorch's private names."""

import datetime
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist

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
