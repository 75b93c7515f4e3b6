"""The part of the runtime that trains models."""

import contextlib
import functools
import hashlib
import numbers
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from distcore.allreduce import AllReduceAlgorithm, Reduction
from distcore.backend import Training
from distcore.cluster.infeed import InfeedContext
from distcore.errors import ArgumentError, UnsupportedError
from distcore.plans import Plan
from distcore.runtime.guards import Allow, allow, guard_for
from distcore.runtime.means import Mean
from distcore.runtime.parts import RuntimeBase
from distcore.runtime.training import batches, comparison, feeds, gradients
from distcore.runtime.training.metrics import Metrics
from distcore.sharding import ShardingSpec
from distcore.tensors import Tensor, examples, totals

PlanLike = Plan | str | os.PathLike[str] | None


class TrainingApi(RuntimeBase):
    """Batches are split as the latest `distribute` needs or, before any, by the default mesh's data axis."""

    _mean: Mean
    _has_distributed = False

    # Models

    def distribute(
        self,
        model: Any,
        plan: PlanLike = None,
        *,
        optimizer: Any = None,
        algorithm: str | AllReduceAlgorithm = "auto",
        compression: str | None = None,
        error_feedback: bool = False,
        defer: bool = False,
    ) -> Any:
        """Lay a model out by a plan, or a plan file; by default, data parallel. Ranks take rank 0's state.

        Returns the model, or the model and the optimizer if one was given. Use what is returned.

        Args:
            algorithm: How gradients are averaged: a spec string or an `AllReduceAlgorithm`.
            compression: "fp16" or "bf16" sends them at half precision.
            error_feedback: Add what compression rounds away to the next step's gradients.
            defer: Give each step the gradients of the step before, at first zeros, so that averaging overlaps
                the step between. `flush_gradients` gives the last.
        """
        options: dict[str, Any] = {
            "algorithm": algorithm,
            "compression": compression,
            "error_feedback": error_feedback,
            "defer": defer,
        }
        if self._role.uses_servers:
            model = self._role.share(model, optimizer, {"plan": plan, **options})
            return model if optimizer is None else (model, optimizer)
        self._role.check_unplaced(model)
        with self._laying_out("distribute", plan, **options) as (checked, reduction):
            model, distributed = self._training.distribute(model, optimizer, reduction, checked)
        return model if optimizer is None else (model, distributed)

    def create(
        self,
        factory: Callable[[], Any],
        plan: PlanLike = None,
        *,
        algorithm: str | AllReduceAlgorithm = "auto",
        compression: str | None = None,
        error_feedback: bool = False,
        defer: bool = False,
    ) -> Any:
        """Do ``distribute(factory(), plan)`` in such a way that no process ever holds the whole model."""
        if self._role.uses_servers:
            raise UnsupportedError(
                "create: an asynchronous worker builds its whole model. Pass it to rt.distribute, with its "
                "optimizer."
            )
        if not callable(factory):
            raise ArgumentError(
                f"create takes a function that builds a model, not a {type(factory).__name__}."
            )
        laying_out = self._laying_out("create", plan, algorithm, compression, error_feedback, defer)
        with laying_out as (checked, reduction):
            return self._training.create(factory, reduction, checked)

    def compare(
        self,
        plan: PlanLike,
        make_model: Callable[[], Any],
        make_optimizer: Callable[[Any], Any],
        losses: Callable[[Any, Any], Tensor],
        batches: Iterable[Any],
        *,
        rtol: float = 1e-3,
    ) -> comparison.Comparison:
        """Train under a plan and on one device, and name the first parameter that differs.

        Args:
            make_model: Builds the same model on each call, with dropout off. Rank 0 needs room for it whole.
            make_optimizer: Builds the optimizer of a model.
            losses: From a model and a batch to one loss per example or token, whose mean is minimised.
            batches: A global batch for each step.
            rtol: The largest error allowed in any gradient, parameter or loss, relative to its norm.
        """
        runtime: Any = self
        return comparison.compare(
            runtime, self._training, _as_plan(plan), make_model, make_optimizer, losses, batches, rtol
        )

    # Input

    @property
    @allow(Allow.WHILE_OPEN)
    def infeed(self) -> InfeedContext:
        """Which share of the input this process should read, and of how many."""
        return self._batching().infeed()

    @allow(Allow.WHILE_OPEN)
    def shard_batch(self, batch: Any, remainder: str = "error") -> Any:
        """Split the rows of a global batch, the same on every rank, between the replicas.

        Rows that do not divide are an error unless `remainder` is "drop" or "pad". With "pad" the result
        is the batch and a float32 mask, 1 for real rows, to pass to `mean` as the weight.
        """
        return batches.shard_batch(self._batching(), batch, remainder)

    @allow(Allow.WHILE_OPEN)
    def shard_batches(self, source: Any, remainder: str = "error") -> Any:
        """Return an iterable of what `shard_batch` gives, with equally many items on every rank.

        The source is an iterable of global batches, such as a ``DataLoader`` or a ``tf.data.Dataset``, or a
        function that takes `infeed` and returns an iterable of only this process's rows.
        """
        return feeds.shard_batches(self.backend, self._batching(), source, remainder)

    @allow(Allow.WHILE_OPEN)
    def local(self, tree: Any) -> Any:
        """Return this process's rows of a batch, or of what was computed from it, as ordinary tensors.

        What the program then computes on them is per rank. Lists with an entry for each example are cut too.
        """
        totals.note_per_rank_code()
        return batches.local(self._sharder, tree)

    @allow(Allow.WHILE_OPEN)
    @contextlib.contextmanager
    def per_rank(self) -> Iterator[None]:
        """Return a scope in which a batch is only this rank's rows, and nothing computed on it is global."""
        totals.note_per_rank_code()
        with self._training.per_rank(), examples.per_rank():
            yield

    @allow(Allow.WHILE_OPEN)
    def seed(self, seed: int, axis: str | Sequence[str] | None = None) -> int:
        """Derive a 31-bit seed that differs along some mesh axes and agrees along the others.

        By default it differs wherever the rows of a batch do. It is that of this process's first device.
        """
        if not isinstance(seed, numbers.Integral):
            raise ArgumentError(f"seed is {seed!r}. Give an integer.")
        training = self._batching()
        place: Any = training.shards_of(training.network.rank)[0]
        if axis is not None:
            mesh = self._sharder.whole_spec(0).mesh
            coordinates = mesh.coordinates(training.network.local_devices[0].id)
            place = [(name, coordinates[name]) for name in sorted(mesh.names_of(axis))]
        return int.from_bytes(hashlib.sha256(repr((int(seed), place)).encode()).digest()[:4]) >> 1

    # Losses and gradients

    @allow(Allow.WHILE_OPEN)
    def mean(self, per_example: Tensor, weight: Any = None) -> Tensor:
        """Return the differentiable mean of all elements over the global batch, or of a sharded tensor.

        The weight has the shape of the values or of their leading dimensions. With no weight in all, the
        mean is 0.
        """
        return self._mean(per_example, weight)

    @allow(Allow.WHILE_OPEN)
    def metrics(self) -> Metrics:
        """Return an empty set of running means."""
        return Metrics(lambda values, weight: self._sharder.gather(self._mean.totals(values, weight)))

    @allow(Allow.WHILE_OPEN)
    def value_and_grad(self, loss_fn: Callable[..., Any], *, has_aux: bool = False) -> Callable[..., Any]:
        """Turn ``loss_fn(model, *args)`` into a function that returns the loss and its reduced gradients.

        With `has_aux`, `loss_fn` returns ``(loss, aux)`` and the result is ``(loss, aux), gradients``.
        """
        differentiate, guard = (
            self._training.value_and_grad(loss_fn, has_aux),
            guard_for("Training", Allow.MANUAL),
        )

        @functools.wraps(differentiate)
        def evaluate(*args: Any, **kwargs: Any) -> Any:
            guard(self)
            return differentiate(*args, **kwargs)

        return evaluate

    @allow(Allow.MANUAL)
    def accumulate(
        self,
        loss_fn: Callable[..., Any],
        model: Any,
        batches: Iterable[Any],
        weights: Iterable[Any] | None = None,
    ) -> tuple[Tensor, Any]:
        """Return the mean of ``value_and_grad(loss_fn)(model, batch)`` over sharded micro-batches.

        For the answer of one large batch, weigh each by its global number of examples or tokens.
        """
        if self._training.defers(model):
            raise UnsupportedError(
                "accumulate: with defer=True each micro-batch would count as a step. Use one batch a step, "
                "or distribute the model without defer."
            )
        return gradients.accumulate(self._training, loss_fn, model, batches, weights)

    def flush_gradients(self, model: Any) -> Any:
        """Return the gradients that ``defer=True`` still holds, as `value_and_grad` gives them.

        On PyTorch they are also the parameters' `grad`. The next step's gradients are zeros again.
        """
        if not self._training.defers(model):
            raise ArgumentError("flush_gradients: this model was not distributed with defer=True.")
        return self._training.flush(model)

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Return a scope in which ``backward()`` only accumulates. The next one after it reduces all."""
        with self._training.no_sync():
            yield

    @allow(Allow.WHILE_OPEN)
    def global_norm(self, tree: Any) -> Tensor:
        """Return the norm of a nest of gradients, or of a PyTorch model's, counting each element once."""
        return gradients.global_norm(self._training, tree)

    @allow(Allow.WHILE_OPEN)
    def clip_by_global_norm(self, tree: Any, max_norm: float) -> tuple[Any, Tensor]:
        """Return gradients scaled to a norm of at most `max_norm`, and their norm before that.

        PyTorch's are scaled in place.
        """
        return gradients.clip_by_global_norm(self._training, tree, max_norm)

    @contextlib.contextmanager
    def _laying_out(
        self,
        name: str,
        plan: PlanLike,
        algorithm: str | AllReduceAlgorithm,
        compression: str | None,
        error_feedback: bool,
        defer: bool,
    ) -> Iterator[tuple[Plan, Reduction]]:
        with self._training.network.world().call(name) as call:
            reduction = Reduction("mean", algorithm, compression, error_feedback=error_feedback, defer=defer)
            checked, before = _as_plan(plan), self._training.rows
            mesh = checked.mesh_over(self._training.network.devices)
            call.describe((("plan", repr(checked)), *reduction.options))
        only_replicates = not checked.splits_model and mesh.axis_size(checked.batch_axes) == mesh.size
        if reduction.is_stateful and not only_replicates:
            raise UnsupportedError(
                "defer and error_feedback need plain data parallelism. Leave them out, or use a plan without "
                "rules, fsdp or a model axis."
            )
        try:
            if only_replicates:
                self._training.rows, network = None, self._training.network
                by_process = self._training.batch_shards == network.world_size
                reduction.algorithm.check(network.world().topology if by_process else network.topology)
            yield checked, reduction
        except BaseException:
            self._training.rows = before
            raise
        self._has_distributed = True
        if plan is not None or self._sharder.latest_mesh is None:
            self._sharder.latest_mesh = mesh

    def _batching(self) -> Training:
        if not self._has_distributed:
            mesh = self._sharder.whole_spec(0).mesh
            has_copies = mesh.axes.get("data", mesh.size) < mesh.size == len(self._training.network.devices)
            self._training.rows = ShardingSpec(mesh, ("data",)) if has_copies else None
        return self._role.batching(self._training)


def _as_plan(plan: PlanLike) -> Plan:
    if plan is None or isinstance(plan, Plan):
        return plan or Plan()
    if isinstance(plan, str | os.PathLike):
        return Plan.from_file(plan)
    raise ArgumentError(
        f"The plan is a {type(plan).__name__}. Pass a dc.Plan or the path of a plan file; an optimizer "
        "goes in optimizer=."
    )
