"""Splitting a global batch between the replicas."""

from typing import Any

import numpy as np

from distcore.backend import Training
from distcore.errors import ArgumentError, offer
from distcore.runtime.operands import HOST_VALUES, host_array
from distcore.tensors import TensorOps, nest

REMAINDERS = ("error", "pad", "drop")


def shard_batch(training: Training, batch: Any, remainder: str) -> Any:
    """See `Runtime.shard_batch`."""
    if remainder not in REMAINDERS:
        raise ArgumentError(f"shard_batch: unknown remainder {remainder!r}. {offer(remainder, REMAINDERS)}")
    ops, shards = training.ops, training.batch_shards
    leaves, rebuild = nest.flatten(ops, batch)
    tensors = [_batch_tensor(ops, batch, leaf) for leaf in leaves]
    rows = _count_rows(ops, batch, leaves, tensors)
    _refuse_listed_rows(ops, batch, rows, "batch")
    if rows % shards and remainder == "error":
        raise ArgumentError(
            f"shard_batch: {rows} rows do not divide between {shards} replicas. Pass remainder='pad' to get "
            "a full batch and a mask, or remainder='drop'."
        )
    kept = rows + -rows % shards if remainder == "pad" else rows - rows % shards
    sharded = rebuild([training.shard_rows(_resize(ops, tensor, rows, kept)) for tensor in tensors])
    if remainder != "pad":
        return sharded
    return sharded, training.shard_rows((np.arange(kept) < rows).astype(np.float32))


def _batch_tensor(ops: TensorOps, batch: Any, leaf: Any) -> Any:
    if ops.is_tensor(leaf) and not ops.is_global(leaf):
        return leaf
    what = f"shard_batch: batch{nest.path_of(ops, batch, leaf)}"
    if isinstance(leaf, HOST_VALUES):
        return host_array(leaf, what)
    kind = "sharded already" if ops.is_tensor(leaf) else f"a {type(leaf).__name__}"
    raise ArgumentError(f"{what} is {kind}. Pass the whole batch as NumPy arrays or ordinary tensors.")


def _count_rows(ops: TensorOps, batch: Any, leaves: list[Any], tensors: list[Any]) -> int:
    counts = {
        tensor.shape[0]: leaf for leaf, tensor in zip(leaves, tensors, strict=True) if len(tensor.shape)
    }
    if len(counts) == 1 and None not in counts:
        return int(next(iter(counts)))
    if not counts:
        raise ArgumentError(
            "shard_batch: the batch holds no tensor with rows. Pass arrays, not lists of numbers."
        )
    found = ", ".join(f"batch{nest.path_of(ops, batch, leaf)} has {rows}" for rows, leaf in counts.items())
    raise ArgumentError(f"shard_batch: every tensor needs the same, known number of rows, but {found}.")


def _refuse_listed_rows(ops: TensorOps, node: Any, rows: int, path: str) -> None:
    """A list with a number for each row is a nest of scalars, which every rank would get whole."""
    if isinstance(node, list | tuple):
        leaves = nest.flatten(ops, node)[0] if len(node) == rows else []
        if leaves and not any(len(getattr(leaf, "shape", ())) for leaf in leaves):
            raise ArgumentError(
                f"shard_batch: {path} lists numbers for the {rows} rows, and only arrays are split. "
                "Convert it with numpy.asarray."
            )
        node = dict(enumerate(node))
    for key, child in node.items() if hasattr(node, "items") else ():
        _refuse_listed_rows(ops, child, rows, f"{path}[{key!r}]")


def _resize(ops: TensorOps, tensor: Any, rows: int, wanted: int) -> Any:
    """Drop rows, or pad with copies of the first, which unlike zeros is sure to be valid input."""
    if wanted == rows or not len(tensor.shape):
        return tensor
    if wanted < rows:
        return tensor[:wanted]
    pieces = [tensor, *[tensor[:1]] * (wanted - rows)]
    return ops.concat(pieces) if ops.is_tensor(tensor) else np.concatenate(pieces)
