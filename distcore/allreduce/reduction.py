"""What an all-reduce means for each dtype, whatever carries it."""

from collections.abc import Sequence

import attrs
import numpy as np

from distcore.allreduce.algorithm import AllReduceAlgorithm, Auto, find_algorithm
from distcore.allreduce.compression import COMPRESSIONS, reduce_compressed
from distcore.allreduce.group import Peers
from distcore.allreduce.packing import group_indices
from distcore.errors import ArgumentError, offer
from distcore.tensors import Tensor, TensorOps
from distcore.tensors.dtypes import FLOATS, accumulator, numpy_dtype
from distcore.tensors.shapes import static_size

OPS = ("sum", "mean", "min", "max")


def check_op(op: str) -> None:
    """Refuse an unknown reduction."""
    if op not in OPS:
        raise ArgumentError(f"Unknown op {op!r}. {offer(op, OPS)}")


def result_dtype(dtype: str, op: str) -> str:
    """Return the dtype of a reduction: means are floats, and a sum of bools is a count."""
    if op == "mean" and dtype not in FLOATS:
        return accumulator(dtype)
    return "int32" if op == "sum" and dtype == "bool" else dtype


def batches(ops: TensorOps, tensors: Sequence[Tensor]) -> list[list[int]]:
    """Return the positions of tensors that can travel together. Empty tensors need not travel."""
    keys = [None if static_size(ops, t) == 0 else (ops.dtype(t), ops.on_cpu(t)) for t in tensors]
    return [indices for key, indices in group_indices(keys).items() if key is not None]


@attrs.frozen
class Reduction:
    """An all-reduce of any tensors: the operation, the algorithm and the compression."""

    op: str = "sum"
    algorithm: AllReduceAlgorithm = attrs.field(default=Auto(), converter=find_algorithm)
    compression: str | None = None

    def __attrs_post_init__(self) -> None:
        check_op(self.op)
        if self.compression is None:
            return
        if self.compression not in tuple(COMPRESSIONS):
            raise ArgumentError(
                f"Unknown compression {self.compression!r}. {offer(self.compression, COMPRESSIONS)}"
            )
        if self.op not in ("sum", "mean"):
            raise ArgumentError(f"Compression applies to sums and means, not to {self.op!r}. Leave it out.")

    def __call__(self, peers: Peers, tensors: Sequence[Tensor], *, overwrite: bool = False) -> list[Tensor]:
        """Reduce the tensors over the peers. With `overwrite`, a result may be its input."""
        ops = peers.ops
        results = []
        for tensor in tensors:
            dtype = ops.dtype(tensor)
            wanted = result_dtype(dtype, self.op)
            results.append(tensor if wanted == dtype else ops.cast(tensor, wanted))
        for batch in batches(ops, results):
            reduced = self._reduce(peers, [results[i] for i in batch], overwrite)
            for i, tensor in zip(batch, reduced, strict=True):
                results[i] = tensor
        return results

    def weighted_mean(self, peers: Peers, tensors: Sequence[Tensor], weight: Tensor) -> list[Tensor]:
        """Average with one scalar weight per peer. Peers of weight zero do not count, even with a NaN."""
        if not tensors:
            return []
        ops, xp = peers.ops, peers.ops.xp
        dtypes = [ops.dtype(tensor) for tensor in tensors]
        wide = max(map(accumulator, dtypes))
        if isinstance(weight, float):
            weight = ops.from_numpy(np.array(weight, numpy_dtype(wide)), tensors[0])
        weight = ops.cast(weight, wide)
        (total,) = Reduction("sum", self.algorithm)(peers, [weight])
        share = weight / xp.where(total == 0, xp.ones_like(total), total)
        terms = []
        for tensor, dtype in zip(tensors, dtypes, strict=True):
            term = ops.cast(tensor, accumulator(dtype)) * ops.cast(share, accumulator(dtype))
            terms.append(xp.where(weight == 0, xp.zeros_like(term), term))
        sums = attrs.evolve(self, op="sum")(peers, terms, overwrite=True)
        return [ops.cast(t, result_dtype(dtype, "mean")) for t, dtype in zip(sums, dtypes, strict=True)]

    def _reduce(self, peers: Peers, tensors: Sequence[Tensor], overwrite: bool) -> list[Tensor]:
        if self.compression is None or peers.ops.dtype(tensors[0]) not in ("float32", "float64"):
            return self.algorithm.all_reduce(peers, tensors, self.op, overwrite=overwrite)

        def reduce(temporaries: Sequence[Tensor], op: str) -> list[Tensor]:
            return self.algorithm.all_reduce(peers, temporaries, op, overwrite=True)

        return reduce_compressed(peers, reduce, tensors, self.op, COMPRESSIONS[self.compression])
