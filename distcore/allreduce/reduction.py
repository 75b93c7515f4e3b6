"""The options of an all-reduce and its result for each dtype, which are the same on every transport."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, ClassVar

import attrs
import numpy as np

from distcore.allreduce.algorithm import AllReduceAlgorithm
from distcore.allreduce.compression import COMPRESSIONS, reduce_compressed
from distcore.allreduce.spec import find_algorithm
from distcore.allreduce.transports import Auto, Native, Transport
from distcore.comm.group import Peers, batches
from distcore.control.checks import INNER, Options
from distcore.errors import ArgumentError, offer
from distcore.tensors import Tensor, TensorOps
from distcore.tensors.cell import StateCell
from distcore.tensors.dtypes import FLOATS, accumulator, numpy_dtype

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


def _spelled(value: Any) -> str:
    """Return an algorithm's class with its fixed settings. Anything else may differ between ranks."""
    kind = type(value)
    if value is None or isinstance(value, int | float | str):
        return repr(value)
    if isinstance(value, tuple):
        return f"({', '.join(map(_spelled, value))})"
    if not attrs.has(kind) or kind.__hash__ in (None, object.__hash__):
        return kind.__name__
    settings = (
        f"{field.name}={_spelled(getattr(value, field.name))}" for field in attrs.fields(kind) if field.eq
    )
    return f"{kind.__name__}({', '.join(settings)})"


@attrs.frozen
class Reduction:
    """An all-reduce of any tensors: the operation, the algorithm and the compression."""

    STORED: ClassVar[str] = "stored"
    """Marks a deferred result in `memory`."""
    RESIDUAL: ClassVar[str] = "residual"
    """Marks a rounding error in `memory`."""

    op: str = "sum"
    algorithm: AllReduceAlgorithm = attrs.field(default=Auto(), converter=find_algorithm)
    compression: str | None = None
    error_feedback: bool = attrs.field(default=False, kw_only=True)
    defer: bool = attrs.field(default=False, kw_only=True)
    """Asks whoever calls this to hand out each result one call later."""
    packed: bool = attrs.field(default=False, kw_only=True)
    """Whether the tensors are already bucketed, so that the algorithm must not join them."""
    memory: dict[Any, Any] = attrs.field(factory=dict, kw_only=True, eq=False, repr=False)
    """What passes from one call to the next, by `STORED` or `RESIDUAL` and the key of a tensor."""

    def __attrs_post_init__(self) -> None:
        check_op(self.op)
        for name in ("error_feedback", "defer"):
            if not isinstance(getattr(self, name), bool):
                raise ArgumentError(f"{name} is {getattr(self, name)!r}. Give True or False.")
        if self.error_feedback and self.compression is None:
            raise ArgumentError(
                "Error feedback makes up for rounding to half precision. Ask for that too, or leave it out."
            )
        if self.compression is None:
            return
        if self.compression not in tuple(COMPRESSIONS):
            raise ArgumentError(
                f"Unknown compression {self.compression!r}. {offer(self.compression, COMPRESSIONS)}"
            )
        if self.op not in ("sum", "mean"):
            raise ArgumentError(f"Compression applies to sums and means, not to {self.op!r}. Leave it out.")

    @property
    def is_stateful(self) -> bool:
        """Whether a result depends on earlier calls."""
        return self.defer or self.error_feedback

    @property
    def options(self) -> Options:
        """What ranks must agree on."""
        name = self.transport or _spelled(self.algorithm)
        options: Options = ("op", self.op), ("algorithm", name), ("compression", self.compression)
        if self.is_stateful:
            options += ("defer", str(self.defer)), ("error_feedback", str(self.error_feedback))
        return options

    @property
    def transport(self) -> str | None:
        """The algorithm's name if it is ``auto`` or ``native``, which only choose a group."""
        return type(self.algorithm).__name__.lower() if isinstance(self.algorithm, Auto | Native) else None

    @staticmethod
    def result_dtype(dtype: str, op: str) -> str:
        """Return the dtype of a result: means are floats, and a sum of bools is a count."""
        return result_dtype(dtype, op)

    def stateless(self) -> "Reduction":
        """Return a copy without deferral or error feedback, for tensors that are reduced only once."""
        return attrs.evolve(self, defer=False, error_feedback=False, memory={})

    def for_scalars(self, op: str) -> "Reduction":
        """Return the exact reduction of the few numbers that go with the tensors, which need no schedule."""
        return Reduction(op, self.algorithm if isinstance(self.algorithm, Transport) else Auto())

    def compresses(self, dtype: str) -> bool:
        """Whether tensors of this dtype travel at half precision."""
        return self.compression is not None and dtype in ("float32", "float64")

    def __call__(
        self,
        peers: Peers,
        tensors: Sequence[Tensor],
        *,
        overwrite: bool = False,
        keys: Sequence[Hashable] = (),
    ) -> list[Tensor]:
        """Reduce the tensors over the peers. With `overwrite`, a result may be its input.

        Errors are fed back to the tensors that come under the same `keys` next time.
        """
        if (call := peers.call("all_reduce")) is not INNER and tensors:
            with call:
                call.describe(self.options, tensors)
                return self(peers, tensors, overwrite=overwrite, keys=keys)
        ops = peers.ops
        results = []
        for tensor in tensors:
            dtype = ops.dtype(tensor)
            wanted = result_dtype(dtype, self.op)
            results.append(tensor if wanted == dtype else ops.cast(tensor, wanted))
        for batch in batches(ops, results):
            reduced = self._reduce(
                peers, [results[i] for i in batch], overwrite, keys and [keys[i] for i in batch]
            )
            for i, tensor in zip(batch, reduced, strict=True):
                results[i] = tensor
        return results

    def delayed(self, ops: TensorOps, tensors: Sequence[Tensor], keys: Sequence[Hashable]) -> list[Tensor]:
        """Store tensors that nothing will change, and return those that these keys had, at first zeros."""
        cells = self._cells(self.STORED, ops, tensors, keys)
        before = [cell.read() for cell in cells]
        for cell, tensor in zip(cells, tensors, strict=True):
            cell.write(tensor)
        return before

    def weighted_mean(
        self,
        peers: Peers,
        tensors: Sequence[Tensor],
        weight: Tensor,
        add_up: Callable[["Reduction", list[Tensor]], list[Tensor]] | None = None,
    ) -> list[Tensor]:
        """Average with one scalar weight per peer. Peers of weight zero do not count, even with a NaN.

        `add_up` runs the two sums in place of the reductions that it is given.
        """
        if not tensors:
            return []
        ops, xp = peers.ops, peers.ops.xp
        dtypes = [ops.dtype(tensor) for tensor in tensors]
        wide = max(map(accumulator, dtypes))
        if isinstance(weight, float):
            weight = ops.from_numpy(np.array(weight, numpy_dtype(wide)), tensors[0])
        weight = ops.cast(weight, wide)
        counting, summing = self.for_scalars("sum"), attrs.evolve(self, op="sum")
        (total,) = add_up(counting, [weight]) if add_up else counting(peers, [weight])
        share = weight / xp.where(total == 0, xp.ones_like(total), total)
        terms = []
        for tensor, dtype in zip(tensors, dtypes, strict=True):
            term = ops.cast(tensor, accumulator(dtype)) * ops.cast(share, accumulator(dtype))
            terms.append(xp.where(weight == 0, xp.zeros_like(term), term))
        sums = add_up(summing, terms) if add_up else summing(peers, terms, overwrite=True)
        return [ops.cast(t, result_dtype(dtype, "mean")) for t, dtype in zip(sums, dtypes, strict=True)]

    def _reduce(
        self, peers: Peers, tensors: Sequence[Tensor], overwrite: bool, keys: Sequence[Hashable]
    ) -> list[Tensor]:
        run = self.algorithm.all_reduce_packed if self.packed else self.algorithm.all_reduce
        if self.compression is None or not self.compresses(peers.ops.dtype(tensors[0])):
            return run(peers, tensors, self.op, overwrite=overwrite)

        def reduce(temporaries: Sequence[Tensor], op: str) -> list[Tensor]:
            send = run if op == "sum" else self.for_scalars(op).algorithm.all_reduce
            return send(peers, temporaries, op, overwrite=True)

        feeds_back = self.error_feedback and keys
        residuals = self._cells(self.RESIDUAL, peers.ops, tensors, keys) if feeds_back else []
        return reduce_compressed(peers, reduce, tensors, self.op, COMPRESSIONS[self.compression], residuals)

    def _cells(
        self, kind: str, ops: TensorOps, likes: Sequence[Tensor], keys: Sequence[Hashable]
    ) -> list[StateCell]:
        for like, key in zip(likes, keys, strict=True):
            if (kind, key) not in self.memory:
                self.memory[kind, key] = ops.cell(like)
        return [self.memory[kind, key] for key in keys]
