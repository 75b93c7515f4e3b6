"""The collectives of ``torch.distributed``, which take this rank's rows of a batch, as distcore's do."""

import functools
import inspect
import itertools
import pickle
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from distcore import ArgumentError
from distcore.backend import is_user_code
from distcore.tensors import totals
from distcore_torch._private import without_torch_function
from distcore_torch.rows import history
from distcore_torch.rows.calls import TOTAL_RULES, argument, found_in, rule
from distcore_torch.rows.scope import mixes_rows, note_own_rows, now
from distcore_torch.rows.tensor import Rows, part_of, parts, rows_in
from distcore_torch.rows.total import Total

_GATHERED_FROM = "_distcore_gathered_from"
"""The attribute in which a batch and its gathered pieces have the same number. An id could be used again."""
_numbers = itertools.count()
_FEW = 1024

_COLLECTIVES = """
    all_gather all_gather_into_tensor all_gather_single all_reduce all_to_all all_to_all_single broadcast
    gather reduce reduce_scatter reduce_scatter_tensor scatter send recv isend irecv
"""


@rule(_COLLECTIVES, dist)
@rule(_COLLECTIVES, dist, table=TOTAL_RULES)
def _collective(func: Any, /, *args: Any, **kwargs: Any) -> Any:
    mixes_rows()
    name = func.__name__
    is_sum = "reduce" in name and kwargs.get("op", dist.ReduceOp.SUM) == dist.ReduceOp.SUM
    source = argument(args, kwargs, int("all_gather" in name), "tensor input_tensor input")
    repeats = type(source) is Total if "gather" in name else is_sum and found_in((args, kwargs), (Total,), [])
    if repeats and not now.local:
        raise ArgumentError(f"torch.distributed.{name}: the value {totals.REFUSAL}")
    if name in ("all_gather", "gather"):
        at = int(name == "gather")
        _as_pieces(argument(args, kwargs, at, "tensor_list gather_list") or [], args[1 - at])
    elif "all_gather" in name and (type(args[0]) is Rows or _is_too_large(*args[:2])):
        raise ArgumentError(
            f"torch.distributed.{name}: the output was sized from a sharded batch, which has all rows "
            "already. Use the batch as it is, or size the output from rt.local(batch)."
        )
    for total in found_in(args[:1], (Total,), []) if name == "broadcast" else ():
        total.history, total.scalars = history.NONE, {}
    if rows_in((args, kwargs)):
        note_own_rows()
    with without_torch_function():
        return func(*parts(args), **parts(kwargs))


def _is_too_large(output: Tensor, source: Any) -> bool:
    return type(source) is Rows and output.numel() == source.owners.group.size * source.numel() > 0


def _as_pieces(outputs: list[Any], source: Any) -> None:
    """Make each entry hold just one rank's rows, also if it came from ``zeros_like(batch)``."""
    outputs[:] = map(part_of, outputs)
    for piece in outputs if type(source) is Rows else ():
        vars(piece)[_GATHERED_FROM] = vars(source).setdefault(_GATHERED_FROM, next(_numbers))


def among_pieces(tensors: list[Any]) -> list[Any]:
    """A batch that was put back among its own gathered pieces stands for this rank's piece."""
    sources = {vars(tensor).get(_GATHERED_FROM) for tensor in tensors if type(tensor) is not Rows} - {None}
    return [part_of(tensor) if vars(tensor).get(_GATHERED_FROM) in sources else tensor for tensor in tensors]


def refusing_totals(native: Callable[..., Any]) -> Callable[..., Any]:
    """Return an ``all_reduce`` or ``reduce`` that notices the whole batch's numbers in an ordinary tensor.

    Only the sum shows that all ranks gave the same numbers. So a small, blocking ``reduce`` runs as an
    all-reduce, and all ranks can raise. Any other raises where the sum arrives.
    """
    signature = inspect.signature(native)

    @functools.wraps(native)
    def reduce(tensor: Any, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or type(tensor) is not Tensor or tensor.is_sparse:
            return native(tensor, *args, **kwargs)
        given = signature.bind(tensor, *args, **kwargs).arguments
        group = given.get("group")
        is_sum = given.get("op", dist.ReduceOp.SUM) == dist.ReduceOp.SUM and not tensor.is_complex()
        if not is_sum or (index := dist.get_rank(group)) < 0:
            return native(tensor, *args, **kwargs)
        check = None if now.local else totals.RecountCheck.begin(f"torch.distributed.{native.__name__}")
        before = [_values(tensor)] if check else []
        arrives = given.get("dst") in (None, dist.get_rank()) and given.get("group_dst") in (None, index)
        if native.__name__ == "reduce" and tensor.numel() <= _FEW and not given.get("async_op"):
            tensor, arrives = tensor if arrives else tensor.clone(), True
            work = dist.distributed_c10d.all_reduce(tensor, group=group)
        else:
            work = native(tensor, *args, **kwargs)
        if check and arrives:
            if work is not None:
                work.wait()
            check.verify_sum(before, [_values(tensor)], dist.get_world_size(group))
        return work

    return reduce


def refusing_rows(native: Callable[..., Any]) -> Callable[..., Any]:
    """Return an ``all_gather_object`` that notices a list or an array with all of a batch's rows."""

    @functools.wraps(native)
    def gather(object_list: list[Any], obj: Any, *args: Any, **kwargs: Any) -> Any:
        result = native(object_list, obj, *args, **kwargs)
        has_rows = isinstance(obj, list | np.ndarray | Tensor) and bool(getattr(obj, "ndim", 1))
        if has_rows and is_user_code(sys._getframe(1).f_code.co_filename):
            check = totals.RecountCheck.begin("torch.distributed.all_gather_object")
            if check is not None:
                check.verify_gather(object_list, _are_equal)
        return result

    return gather


def _values(tensor: Tensor) -> np.ndarray:
    return (tensor.float() if tensor.dtype is torch.bfloat16 else tensor).numpy(force=True).copy()


def _are_equal(first: Any, other: Any) -> bool:
    """Compare by what was sent, except that a tensor's pickle holds the address of its memory."""
    if isinstance(first, Tensor) and isinstance(other, Tensor):
        return torch.equal(first.cpu(), other.cpu())
    if isinstance(first, list) and isinstance(other, list):
        return len(first) == len(other) and all(map(_are_equal, first, other))
    return pickle.dumps(first) == pickle.dumps(other)
