"""Summing sparse tensors, by concatenating their indices and values."""

from collections.abc import Sequence
from typing import Any

from distcore.tensors import Tensor, TensorOps
from distcore.tensors.sparse import Entries


def join(ops: TensorOps, parts: Sequence[Entries], device: Any) -> Entries:
    """Return the entries of a process's devices, in their order, in new memory on one of them."""
    with ops.devices.scope(device):
        indices = ops.concat([ops.devices.move(part.indices, device) for part in parts])
        values = ops.concat([ops.devices.move(part.values, device) for part in parts])
    return Entries(indices, values, parts[0].shape)


def spread(ops: TensorOps, entries: Entries, devices: Sequence[Any]) -> list[Tensor]:
    """Return a sparse tensor of its own for each device."""
    tensors = []
    for number, device in enumerate(devices):
        with ops.devices.scope(device):
            parts = [ops.devices.move(part, device) for part in entries[:2]]
            indices, values = map(ops.copy, parts) if number else parts
            tensors.append(ops.from_entries(Entries(indices, values, entries.shape)))
    return tensors
