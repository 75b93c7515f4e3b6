"""Exchanges of a model's state and gradients that take more than one collective of a `Group`."""

from collections.abc import Sequence

from distcore.allreduce import Peers, Reduction
from distcore.allreduce.reduction import result_dtype
from distcore.allreduce.transports import Auto, Transport
from distcore.collectives import all_gather, broadcast
from distcore.collectives.operands import Operands
from distcore.tensors import Tensor
from distcore.tensors.sparse import Entries


def broadcast_in_place(peers: Peers, tensors: Sequence[Tensor], name: str) -> None:
    """Overwrite tensors with the first peer's. Errors call this `name`."""
    broadcast(peers, Operands(peers.ops, name, list(tensors)), Auto(), 0, inplace=True)


def gather_uneven(peers: Peers, tensors: Sequence[Tensor], name: str) -> list[Tensor]:
    """Concatenate the peers' tensors, which may differ in length, differentiably. Errors call this `name`."""
    with peers.call(name) as call:
        operands = Operands(peers.ops, name, list(tensors), differentiable=True)
        call.describe((), operands.tensors, operands.outline(), 0)
        return all_gather(peers, operands, Auto(), 0)


def gather_entries(processes: Peers, reduction: Reduction, own: Entries, contributors: int) -> Entries:
    """Return every process's entries in rank order. For a mean, the values are divided by `contributors`."""
    ops = processes.ops
    values = ops.cast(own.values, result_dtype(ops.dtype(own.values), reduction.op))
    values = values / contributors if reduction.op == "mean" else values
    transport = reduction.algorithm if isinstance(reduction.algorithm, Transport) else Auto()
    operands = Operands(ops, "A sparse reduction", [own.indices, values])
    indices, values = all_gather(processes, operands, transport, 0)
    return Entries(indices, values, own.shape)
