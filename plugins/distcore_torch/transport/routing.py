"""DTensor's own collectives, as in `full_tensor`, over distcore's transports and with its checks.

They are operators that name their process group. For the group of a mesh that a runtime made, if it lies
within one host, a CPU kernel here does the work. Every other call goes on to PyTorch's kernel.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from distcore.allreduce import Group, Reduction
from distcore.backend import Network, require_owner_thread
from distcore.tensors import ITEM_SIZES, TensorOps
from distcore_torch import patches
from distcore_torch._private import untraced

_OPS = {"sum": "sum", "avg": "mean", "min": "min", "max": "max"}


class _Route(NamedTuple):
    network: Network
    ranks: tuple[int, ...]


_routes: dict[str, _Route] = {}


def add_route(network: Network, name: str, ranks: Sequence[int]) -> None:
    """Carry the traffic of a process group from now on. Its members all call this."""
    if len(ranks) > 1 and len({network.devices[rank].host for rank in ranks}) == 1:
        _install()
        _routes[name] = _Route(network, tuple(ranks))


def drop_routes(network: Network) -> None:
    """Leave the traffic to PyTorch again."""
    for name in [name for name, route in _routes.items() if route.network is network]:
        del _routes[name]


@functools.cache
def _install() -> object:
    """Register the kernels, which last as long as the result does."""
    library = torch.library.Library("_c10d_functional", "IMPL")
    kernels: Any = _all_reduce, _all_reduce_in_place, _all_gather, _reduce_scatter
    for (name, patch), kernel in zip(patches.CPU_COLLECTIVES.items(), kernels, strict=True):
        library.impl(name, functools.partial(_or_native, kernel, patch.find()), "CPU")
    return library


def _or_native(kernel: Callable[..., Any], operator: Any, *args: Any) -> Any:
    """Run a kernel and, if it returns None, PyTorch's own, which serves every key without one.

    The handle from `torch.library.get_kernel` would call that with the GIL held, and so deadlock with a gloo
    thread that is dropping a tensor.
    """
    result = kernel(*args)
    no_keys = torch.DispatchKeySet(torch.DispatchKey.Undefined)
    return operator.redispatch(no_keys, *args) if result is None else result


def _all_reduce(tensor: torch.Tensor, op: str, group: Any) -> torch.Tensor | None:
    return _run("all_reduce", group, tensor, op, lambda via, ops, x: via.all_reduce([x], _OPS[op])[0])


def _all_reduce_in_place(tensor: torch.Tensor, op: str, group: Any) -> torch.Tensor | None:
    """What Inductor makes of the other, which a rank that runs eagerly may be calling."""
    total = _all_reduce(tensor, op, group)
    return None if total is None else tensor.copy_(total)


def _all_gather(tensor: torch.Tensor, size: int, group: Any) -> torch.Tensor | None:
    def gather(via: Group, ops: TensorOps, x: torch.Tensor) -> torch.Tensor | None:
        return via.all_gather_rows(ops, x) if x.ndim else None

    return _run("all_gather", group, tensor, None, gather)


def _reduce_scatter(tensor: torch.Tensor, op: str, size: int, group: Any) -> torch.Tensor | None:
    def scatter(via: Group, ops: TensorOps, x: torch.Tensor) -> torch.Tensor | None:
        return via.reduce_scatter_rows(ops, x, size, _OPS[op]) if x.ndim and len(x) % size == 0 else None

    return _run("reduce_scatter", group, tensor, op, scatter)


@untraced
def _run(
    name: str,
    group: Any,
    tensor: torch.Tensor,
    op: str | None,
    collective: Callable[[Group, TensorOps, torch.Tensor], torch.Tensor | None],
) -> torch.Tensor | None:
    route = _routes.get(getattr(group, "group_name", group))
    if route is None:
        return None
    network, ops = route.network, route.network.ops
    # Also what goes on to PyTorch is compared, or a rank that differs might wait there alone.
    with network.call(f"DTensor's {name}", route.ranks) as call:
        call.describe((("op", op),) if op else (), [tensor])
        result = None
        if tensor.numel() and _is_carried(ops.dtype(tensor), op):
            result = collective(network.peers((route.ranks,)).fastest([tensor]), ops, ops.operand(tensor))
    if result is None:  # PyTorch runs it after this call's turn has ended.
        require_owner_thread(f"This {name} of a DTensor")
    return result


def _is_carried(dtype: str, op: str | None) -> bool:
    return dtype in ITEM_SIZES and (
        op is None or (op in _OPS and Reduction.result_dtype(dtype, _OPS[op]) == dtype)
    )
