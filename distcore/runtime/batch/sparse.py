"""Summing sparse tensors, which is putting their entries end to end."""

from collections.abc import Sequence
from typing import Any

from distcore.allreduce import Peers, Reduction
from distcore.allreduce.reduction import result_dtype
from distcore.allreduce.transports import Auto, Transport
from distcore.runtime.collectives import all_gather
from distcore.runtime.operands import Operands
from distcore.tensors import Tensor, TensorOps
from distcore.tensors.sparse import Entries


def join(ops: TensorOps, parts: Sequence[Entries], device: Any) -> Entries:
    """Return the entries of a process's devices, in their order, in new memory on one of them."""
    with ops.devices.scope(device):
        indices = ops.concat([ops.devices.move(part.indices, device) for part in parts])
        values = ops.concat([ops.devices.move(part.values, device) for part in parts])
    return Entries(indices, values, parts[0].shape)


def gather(processes: Peers, reduction: Reduction, own: Entries, contributors: int) -> Entries:
    """Return every process's entries in rank order. For a mean, the values are divided by `contributors`."""
    ops = processes.ops
    values = ops.cast(own.values, result_dtype(ops.dtype(own.values), reduction.op))
    values = values / contributors if reduction.op == "mean" else values
    transport = reduction.algorithm if isinstance(reduction.algorithm, Transport) else Auto()
    operands = Operands(ops, "A sparse reduction", [own.indices, values])
    indices, values = all_gather(processes, operands, transport, 0)
    return Entries(indices, values, own.shape)


def spread(ops: TensorOps, entries: Entries, devices: Sequence[Any]) -> list[Tensor]:
    """Return a sparse tensor of its own for each device."""
    tensors = []
    for number, device in enumerate(devices):
        with ops.devices.scope(device):
            parts = [ops.devices.move(part, device) for part in entries[:2]]
            indices, values = map(ops.copy, parts) if number else parts
            tensors.append(ops.from_entries(Entries(indices, values, entries.shape)))
    return tensors
