"""`AllReduceAlgorithm`: the collectives that algorithms run on, over gloo for CPUs and NCCL for GPUs."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist

from distcore import CommunicationError, UnsupportedError
from distcore.allreduce import Engine
from distcore.tensors import FLOATS
from distcore_torch import _private
from distcore_torch._private import untraced
from distcore_torch.cluster import failure

_OPS = {"sum": dist.ReduceOp.SUM, "min": dist.ReduceOp.MIN, "max": dist.ReduceOp.MAX}
_RING_BYTES = 256 << 10
"""Gloo gathers into a buffer of its own. From this size, copying that costs more than a loop in Python."""


class TorchEngine(Engine):
    """One group of ranks. A CUDA result is ordered on the current stream; the host does not wait for it."""

    dtypes = (*FLOATS, "bool", "int8", "uint8", "int32", "int64")

    def __init__(self, groups: Mapping[str, Any], ranks: Sequence[int], rank: int, timeout: float) -> None:
        self._groups = groups
        self._ranks = list(ranks)
        self._index = ranks.index(rank)
        self._size = len(ranks)
        self._timeout = timeout

    @untraced
    def all_reduce(self, tensor: torch.Tensor, op: str, *, overwrite: bool = False) -> torch.Tensor:
        result = _writable(tensor, overwrite)
        options = dist.AllreduceOptions()
        options.reduceOp = _OPS[op]
        self._run("all_reduce", tensor, "allreduce", [_wire(result)], options)
        return result

    @untraced
    def broadcast(self, tensor: torch.Tensor, root: int, *, overwrite: bool = False) -> torch.Tensor:
        result = _writable(tensor, overwrite)
        options = dist.BroadcastOptions()
        options.rootRank = root
        self._run("broadcast", tensor, "broadcast", [_wire(result)], options)
        return result

    @untraced
    def all_gather(self, tensor: torch.Tensor) -> torch.Tensor:
        result = tensor.new_empty((self._size, *tensor.shape))
        if not tensor.is_cpu or tensor.nbytes < _RING_BYTES:
            self._run("all_gather", tensor, _private.ALL_GATHER_INTO, _wire(result), _wire(tensor))
            return result
        result[self._index] = tensor
        with self._calling("all_gather", "cpu"):
            for place in range(self._index, self._index - self._size + 1, -1):
                self._pass_on(_wire(result[place]), _wire(result[place - 1]))
        return result

    @untraced
    def reduce_scatter(self, stacked: torch.Tensor, op: str) -> torch.Tensor:
        if stacked.is_cpu:
            # Gloo's own is an all-reduce, which sends twice as much as this.
            parts = self._trade("reduce_scatter", stacked)
            if op == "sum":
                return parts.sum(0, dtype=parts.dtype)
            return parts.amin(0) if op == "min" else parts.amax(0)
        result = stacked.new_empty(stacked.shape[1:])
        options = dist.ReduceScatterOptions()
        options.reduceOp = _OPS[op]
        self._run(
            "reduce_scatter", stacked, _private.REDUCE_SCATTER_INTO, _wire(result), _wire(stacked), options
        )
        return result

    @untraced
    def all_to_all(self, stacked: torch.Tensor) -> torch.Tensor:
        return self._trade("all_to_all", stacked)

    @untraced
    def permute(self, tensor: torch.Tensor, pairs: Sequence[tuple[int, int]]) -> torch.Tensor:
        # An all-to-all whose other parts are empty. Separate sends and receives can deadlock on NCCL.
        members = range(self._size)
        sends = [tensor.numel() * ((self._index, member) in pairs) for member in members]
        receives = [tensor.numel() * ((member, self._index) in pairs) for member in members]
        result = tensor.new_zeros(tensor.shape)
        output, source = _wire(result)[: sum(receives)], _wire(tensor)[: sum(sends)]
        self._run("permute", tensor, "alltoall_base", output, source, receives, sends, dist.AllToAllOptions())
        return result

    @untraced
    def barrier(self) -> None:
        self._run("barrier", None, "barrier", dist.BarrierOptions())

    def _trade(self, name: str, stacked: torch.Tensor) -> torch.Tensor:
        result = stacked.new_empty(stacked.shape)
        self._run(
            name, stacked, "alltoall_base", _wire(result), _wire(stacked), [], [], dist.AllToAllOptions()
        )
        return result

    def _pass_on(self, sent: torch.Tensor, received: torch.Tensor) -> None:
        """Take one step around the ring of members."""
        works = [self._groups["cpu"].recv([received], (self._index - 1) % self._size, 0)]
        try:
            works.append(self._groups["cpu"].send([sent], (self._index + 1) % self._size, 0))
            while works:
                works.pop().wait()
        finally:
            works.clear()  # A traceback would keep them, and with them the sockets open.

    def _run(self, name: str, tensor: torch.Tensor | None, method: str, *args: Any) -> None:
        with self._calling(name, device_type := "cpu" if tensor is None else tensor.device.type):
            getattr(self._groups[device_type], method)(*args).wait()

    @contextlib.contextmanager
    def _calling(self, name: str, device_type: str) -> Iterator[None]:
        if not self._groups:
            raise CommunicationError(f"{name}: this runtime is closed. Call dc.init again.")
        if device_type not in self._groups:
            raise UnsupportedError(
                f"{name}: the tensor is on a {device_type} device. Move it to {' or '.join(self._groups)}."
            )
        try:
            yield
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            others = [rank for rank in self._ranks if rank != self._ranks[self._index]]
            listed = ", ".join(map(str, others[:8])) + (", ..." if len(others) > 8 else "")
            action = f"{name} with rank{'s' if len(others) > 1 else ''} {listed}"
            raise failure(action, error, self._timeout) from error


def _writable(tensor: torch.Tensor, overwrite: bool) -> torch.Tensor:
    if overwrite and tensor.is_contiguous() and not tensor.is_inference():
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def _wire(tensor: torch.Tensor) -> torch.Tensor:
    """Return the elements as a vector that the engines take: a view, if the tensor is contiguous."""
    flat = tensor.contiguous().view(-1)
    return flat.view(torch.uint8) if flat.dtype is torch.bool else flat
