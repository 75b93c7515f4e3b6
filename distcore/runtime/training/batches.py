"""Splitting a global batch between the replicas."""

from typing import Any

import numpy as np

from distcore.backend import Training
from distcore.errors import ArgumentError, offer
from distcore.runtime.operands import HOST_VALUES, host_array
from distcore.tensors import TensorOps, nest

REMAINDERS = ("error", "pad", "drop")


class Batch:
    """A nest of arrays and ordinary tensors with one number of rows. Scalars may be among them."""

    def __init__(self, ops: TensorOps, tree: Any) -> None:
        self._ops = ops
        self._tree = tree
        leaves, self.rebuild = nest.flatten(ops, tree)
        self.tensors = [self._admit(leaf) for leaf in leaves]
        counts = {t.shape[0]: leaf for leaf, t in zip(leaves, self.tensors, strict=True) if len(t.shape)}
        if not counts:
            raise ArgumentError(
                "shard_batch: the batch has no tensor with rows. Pass arrays, not lists of numbers."
            )
        if len(counts) > 1 or None in counts:
            found = ", ".join(f"batch{nest.path_of(ops, tree, leaf)} has {n}" for n, leaf in counts.items())
            raise ArgumentError(
                f"shard_batch: every tensor needs the same, known number of rows, but {found}."
            )
        self.rows = int(next(iter(counts)))
        self._refuse_listed_rows(tree, "batch")

    def resized(self, wanted: int) -> list[Any]:
        """Drop rows, or pad with copies of the first, which unlike zeros is sure to be valid input."""
        return [self._resize(tensor, wanted) for tensor in self.tensors]

    def _resize(self, tensor: Any, wanted: int) -> Any:
        if wanted == self.rows or not len(tensor.shape):
            return tensor
        if wanted < self.rows:
            return tensor[:wanted]
        pieces = [tensor, *[tensor[:1]] * (wanted - self.rows)]
        return self._ops.concat(pieces) if self._ops.is_tensor(tensor) else np.concatenate(pieces)

    def _refuse_listed_rows(self, node: Any, path: str) -> None:
        """A list with a number for each row is a nest of scalars, which every rank would get whole."""
        if isinstance(node, list | tuple):
            leaves = nest.flatten(self._ops, node)[0] if len(node) == self.rows else []
            if leaves and not any(len(getattr(leaf, "shape", ())) for leaf in leaves):
                raise ArgumentError(
                    f"shard_batch: {path} lists numbers for the {self.rows} rows, and only arrays are split. "
                    "Convert it with numpy.asarray."
                )
            node = dict(enumerate(node))
        for key, child in node.items() if hasattr(node, "items") else ():
            self._refuse_listed_rows(child, f"{path}[{key!r}]")

    def _admit(self, leaf: Any) -> Any:
        ops = self._ops
        if ops.is_tensor(leaf) and not ops.is_global(leaf):
            return leaf
        what = f"shard_batch: batch{nest.path_of(ops, self._tree, leaf)}"
        if isinstance(leaf, HOST_VALUES):
            return host_array(leaf, what)
        kind = "sharded already" if ops.is_tensor(leaf) else f"a {type(leaf).__name__}"
        raise ArgumentError(f"{what} is {kind}. Pass the whole batch as NumPy arrays or ordinary tensors.")


def check_remainder(remainder: str) -> None:
    """Refuse an unknown way to deal with rows that do not divide."""
    if remainder not in REMAINDERS:
        raise ArgumentError(f"Unknown remainder {remainder!r}. {offer(remainder, REMAINDERS)}")


def kept_rows(rows: int, shards: int, remainder: str) -> int:
    """Return the size of a batch after padding or dropping."""
    if rows % shards and remainder == "error":
        raise ArgumentError(
            f"shard_batch: {rows} rows do not divide between {shards} replicas. Pass remainder='pad' to get "
            "a full batch and a mask, or remainder='drop'."
        )
    return rows + -rows % shards if remainder == "pad" else rows - rows % shards


def mask(real: int, rows: int) -> np.ndarray:
    """Return 1 for each real row and 0 for each row of padding."""
    return (np.arange(rows) < real).astype(np.float32)


def shard_batch(training: Training, tree: Any, remainder: str) -> Any:
    """See `Runtime.shard_batch`."""
    check_remainder(remainder)
    return split_batch(training, Batch(training.ops, tree), remainder)


def split_batch(training: Training, batch: Batch, remainder: str) -> Any:
    """Place a global batch that has been checked."""
    kept = kept_rows(batch.rows, training.batch_shards, remainder)
    sharded = batch.rebuild([training.shard_rows(tensor) for tensor in batch.resized(kept)])
    return (sharded, training.shard_rows(mask(batch.rows, kept))) if remainder == "pad" else sharded


def join_batch(training: Training, batch: Batch, rows: int) -> Any:
    """Place a batch that holds only this process's rows, after bringing it to that many."""
    place = [training.join_rows if len(tensor.shape) else training.shard_rows for tensor in batch.tensors]
    return batch.rebuild([each(tensor) for each, tensor in zip(place, batch.resized(rows), strict=True)])
