"""`BatchAllReduce`, which sums a list of tensors over all devices."""

import functools
import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

from distcore.allreduce import AllReduceAlgorithm, Reduction
from distcore.allreduce.bucketing import Pipeline
from distcore.allreduce.params import algorithm_from_params
from distcore.backend import Lane
from distcore.collectives import reducing
from distcore.control.checks import Description
from distcore.errors import ArgumentError, UnsupportedError
from distcore.runtime.batch.inputs import CALLER, Form, ReductionInputs
from distcore.runtime.batch.job import BatchReduction
from distcore.runtime.guards import Allow, guard_for
from distcore.runtime.handles import Handle
from distcore.runtime.parts import parts_of
from distcore.runtime.runtime import Runtime
from distcore.runtime.sharded.scope import current_scope

MAX_SPLITS = 1 << 16
_KEPT_PLANS = 64
_PACKING = ("num_splits", "small_max_bytes", "small_max_group")
_OWN_PARAMS = ("op", "compact", "error_feedback", "defer", *_PACKING)
_RENAMED_PARAMS = {"gradient_repacking": "num_splits", "compact_gradient_transfer": "compact"}

Lists = Sequence[Sequence[Any]]


class _Deferred(NamedTuple):
    form: Form
    running: tuple[BatchReduction, Handle] | None = None
    """Without it, the batch waits in its pipeline's cells, where traced code can reach it."""


class BatchAllReduce:
    """Sums a list of tensors over all devices of the job: ``summed = reduce(tensors)``.

    Both are indexed ``[local device][i]``. Every rank makes the same calls. A reducer serves one thread.

    Args:
        algorithm: A spec string, such as ``"xring#2"``, or an `AllReduceAlgorithm`.
        op: "sum" or "mean".
        num_splits: Join the tensors of each dtype and reduce them in this many pieces. 0 or None joins none.
        compact: Send float32 and float64 at half precision: "fp16", which True also means, or "bf16".
        error_feedback: Add what compaction rounds away to the next call's tensors.
        defer: Return the sums of the call before, at first zeros, and reduce these meanwhile.
        small_max_bytes: If above 0, join adjacent float32 tensors of at most this size.
        small_max_group: How many of those to join at most.
    """

    def __init__(
        self,
        rt: Runtime,
        algorithm: str | AllReduceAlgorithm = "auto",
        *,
        op: str = "sum",
        num_splits: int | None = 0,
        compact: bool | str = False,
        error_feedback: bool = False,
        defer: bool = False,
        small_max_bytes: int = 0,
        small_max_group: int = 10,
    ) -> None:
        parts = parts_of(rt, CALLER, Allow.ALWAYS)
        if op not in ("sum", "mean"):
            raise ArgumentError(f"{CALLER}: op is {op!r}. Use 'sum' or 'mean'; rt.all_reduce has the others.")
        compression = "fp16" if compact is True else compact or None
        self._reduction = Reduction(
            op, algorithm, compression, error_feedback=error_feedback, defer=defer, packed=True
        )
        self._packing = (
            _count("num_splits", num_splits or 0, MAX_SPLITS),
            _count("small_max_bytes", small_max_bytes, 1 << 62),
            _count("small_max_group", small_max_group, 1 << 62),
        )
        self._backend = rt.backend
        self._ops = rt.backend.ops
        self._network, self._background = parts.network, parts.background
        self._guard = functools.partial(guard_for(CALLER, Allow.WHILE_OPEN), rt)
        self._reduction.algorithm.check(self._network.topology)
        self._plans: dict[Form, tuple[Pipeline, Description]] = {}
        self._deferred: _Deferred | None = None

    @classmethod
    def from_params(cls, rt: Runtime, **params: Any) -> Self:
        """Set up as tf_cnn_benchmarks does from its parameters, with which this class's keywords may come."""
        own = {name: params.pop(name) for name in _OWN_PARAMS if name in params}
        own |= {name: params.pop(theirs) for theirs, name in _RENAMED_PARAMS.items() if theirs in params}
        if (consistency := params.pop("variable_consistency", "strong")) not in ("strong", "relaxed"):
            raise ArgumentError(f"variable_consistency is {consistency!r}. Use 'strong' or 'relaxed'.")
        own.setdefault("defer", consistency == "relaxed")
        chosen = algorithm_from_params(**params)
        own = {"small_max_bytes": chosen.small_max_bytes, "small_max_group": chosen.small_max_group} | own
        return cls(rt, chosen.algorithm, **own)

    def __call__(self, tensors: Lists, *, inplace: bool = False) -> list[list[Any]]:
        """Return the sums, each on its device. With `inplace`, mutable inputs receive them."""
        batch, inplace = self._admit(tensors, inplace, started=self._reduction.defer)
        if self._reduction.defer:
            return self._defer(batch, inplace)
        if self._reduction.error_feedback:  # Reductions that are still running have errors to hand on.
            self._backend.async_worker.wait()
        job = self._job(batch, Lane.CALLER, overwrite=batch.may_overwrite)
        return _finish(job, batch, job.run(), inplace)

    def start(self, tensors: Lists, *, inplace: bool = False) -> Handle:
        """Start a reduction and return its handle. It has its own copy, so the inputs may change at once."""
        if self._reduction.defer:
            raise ArgumentError(f"{CALLER}: with defer=True every call starts a reduction. Call it instead.")
        batch, inplace = self._admit(tensors, inplace, started=True)
        job, lane = self._snapshot(batch)
        return self._background.start(lane, job.run, lambda sums: _finish(job, batch, sums, inplace))

    def flush(self) -> list[list[Any]] | None:
        """Return the sums of the last deferred call, or None if there are none. The next call gives zeros."""
        if (deferred := self._deferred) is None:
            return None
        if deferred.running is None:
            return self(deferred.form.rows(deferred.form.zeros(self._ops)))
        self._deferred = None
        return deferred.form.rows(deferred.running[1].wait())

    def _admit(self, tensors: Lists, inplace: bool, started: bool) -> tuple[ReductionInputs, bool]:
        self._guard()
        per_device, reduction = current_scope() is not None, self._reduction
        if per_device and reduction.is_stateful:
            raise UnsupportedError(
                f"{CALLER}: a function given to rt.manual is pure, so it cannot defer or feed errors back. "
                "Call this outside it, or pass these options to rt.distribute."
            )
        devices = [None] if per_device else self._ops.devices.given
        keep_sparse = not per_device and not (reduction.defer and self._defers_in_cells())
        with self._background.preparing(CALLER, self._network.world, started):
            batch = ReductionInputs(
                self._ops, tensors, devices, per_device=per_device, keep_sparse=keep_sparse, inplace=inplace
            )
            batch.operands.check_summable(reduction.op, self._network.world_size)
            if inplace := inplace and not per_device:
                batch.open_for_writing(reduction.op)
        if (scope := current_scope()) and (variation := scope.variation):
            batch.operands.finish = lambda place, total: variation.equal(total, scope.axes)
        if batch.operands.tracked and not reduction.is_stateful and len(devices) == 1:
            batch.adjoint = reducing(self._network.world(), batch.operands, reduction)
        return batch, inplace

    def _defers_in_cells(self) -> bool:
        return self._ops.is_tracing() or (self._deferred is not None and self._deferred.running is None)

    def _defer(self, batch: ReductionInputs, inplace: bool) -> list[list[Any]]:
        before, in_cells = self._deferred, self._defers_in_cells()
        if before is not None and (before.form != batch.form or (in_cells and before.running)):
            change = "was not traced" if before.form == batch.form else "had other shapes or dtypes"
            remedy = "Call flush() first, or use" if before.running else "Use"
            raise ArgumentError(f"{CALLER}: the deferred call {change}. {remedy} another BatchAllReduce.")
        if in_cells:
            self._deferred, job = _Deferred(batch.form), self._job(batch, Lane.CALLER, snapshot=True)
            return batch.results(job.run(delay=True), inplace)
        job, lane = self._snapshot(batch)
        earlier = before.running if before else None
        # First, so that the device waits only for the reduction before this one.
        sums = earlier[1].wait() if earlier else ()
        self._deferred = _Deferred(batch.form, (job, self._background.start(lane, job.run, list)))
        if earlier is None:
            return batch.results(batch.form.zeros(self._ops, self._reduction.op), inplace)
        return _finish(earlier[0], batch, sums, inplace)

    def _snapshot(self, batch: ReductionInputs) -> tuple[BatchReduction, Lane]:
        one_device = len(batch.form.devices) == 1
        tensors = [*batch.operands.tensors, *(parts[0].values for parts in batch.sparse)]
        lane = self._background.lane(self._reduction.algorithm, tensors, one_device)
        return self._job(batch, lane, snapshot=True), lane

    def _job(
        self, batch: ReductionInputs, lane: Lane, *, overwrite: bool = False, snapshot: bool = False
    ) -> BatchReduction:
        scope = current_scope()
        devices = self._network.all_devices(lane) if scope is None else scope.peers(None)
        plan = self._plans.pop(batch.form, None)
        if plan is None:
            pipeline = Pipeline(self._reduction, [kind for _, kind in batch.form.dense], *self._packing)
            plan = (
                pipeline,
                batch.form.described((*self._reduction.options, *zip(_PACKING, self._packing, strict=True))),
            )
        self._plans[batch.form] = pipeline, description = plan
        if scope is not None:
            scope.calls.append(description)
        if len(self._plans) > _KEPT_PLANS:
            self._plans.pop(next(iter(self._plans)))
        return BatchReduction(devices, pipeline, batch, description, overwrite=overwrite, snapshot=snapshot)


def _finish(
    job: BatchReduction, batch: ReductionInputs, sums: Sequence[Any], inplace: bool
) -> list[list[Any]]:
    results = batch.results(sums, inplace)
    job.release(copied=inplace and not batch.has_gaps)
    return results


def _count(name: str, value: Any, most: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not 0 <= int(value) <= most:
        limit = f" to {most}" if most == MAX_SPLITS else " up"
        raise ArgumentError(f"{CALLER}: {name} is {value!r}. Give a whole number from 0{limit}.")
    return int(value)
