"""`VarWrapper` and `AllReduceAlgorithm` in training: replicas in each process, or DTensors under a plan."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from distcore import ArgumentError, Plan, UnsupportedError
from distcore.allreduce import Reduction
from distcore.backend import Heap, Layout, Network, Parameter, Placement, Step, Training
from distcore.tensors import Tensor, nest, totals
from distcore_keras import storage
from distcore_keras.fitting import Fitting
from distcore_tensorflow import _private, shuffles
from distcore_tensorflow.keras_adapter import TensorFlowAdapter
from distcore_tensorflow.models.sharded_init import gather_unplaced, sharded_init
from distcore_tensorflow.models.sharded_models import ShardedModels, rows_under
from distcore_tensorflow.models.sharded_parameter import fit_gradient, is_sharded
from distcore_tensorflow.models.structure import MODELS, STRUCTURE, as_source
from distcore_tensorflow.parallel.data.batch_norm import sharing_statistics
from distcore_tensorflow.parallel.data.gradients import flush
from distcore_tensorflow.parallel.data.replicas import Replicas
from distcore_tensorflow.parallel.data.tapes import averaging, differentiate, local_gradients
from distcore_tensorflow.parallel.model import Models, TensorFlowModel
from distcore_tensorflow.rows import tags
from distcore_tensorflow.rows.batches import (
    as_rows,
    drawing_by_share,
    heeding_tags,
    terms_of_mean,
    with_padding,
)
from distcore_tensorflow.rows.comm import BatchComm
from distcore_tensorflow.rows.draws import as_seeded
from distcore_tensorflow.sharded.placing import Placer
from distcore_tensorflow.tensors import dense
from distcore_tensorflow.transport.comparing import hashed_strings, sum_of_bits

_MEAN = Reduction("mean")


class TensorFlowTraining(Training):
    global_batches = True

    def __init__(self, network: Network, placement: Placement, placer: Placer) -> None:
        super().__init__(network, placement)
        self._placer = placer
        self._peers = network.world()
        self._replicas = Replicas(network)
        self._comm = BatchComm(self._peers, self._replicas.holds)
        sharded = ShardedModels(self, placer, self._comm)
        fitting = Fitting(TensorFlowAdapter(self, self._comm, self._replicas, sharded))
        self._models = Models(network, self._replicas, sharded, fitting, self._patch_framework)
        self._stepped_paths: list[str] = []
        self._patches, self._is_patched = contextlib.ExitStack(), False
        if self._peers.size > 1:
            self._patches.enter_context(drawing_by_share(self._comm))
            self._patches.enter_context(shuffles.counting_passes(self._peers.size))

    def close(self) -> None:
        """Leave tapes and models as they were before any was distributed."""
        self._models.close()
        self._patches.close()

    def distribute(self, model: Any, optimizer: Any, reduction: Reduction, plan: Plan) -> tuple[Any, Any]:
        handle = TensorFlowModel(self._models, model, optimizer, reduction, plan.splits_model)
        self.parallelize(handle, plan)
        return handle.model, optimizer

    def lay_out(self, plan: Plan, parameters: Sequence[Parameter]) -> Layout:
        layout = super().lay_out(plan, parameters)
        self.rows = self.rows and rows_under(layout)
        return layout

    def create(self, factory: Callable[[], Any], reduction: Reduction, plan: Plan) -> Any:
        if not plan.splits_model:
            return self.distribute(factory(), None, reduction, plan)[0]
        if plan.fsdp:
            Heap.release_large_blocks()
        with sharded_init(self._peers) as created:
            model = factory()
        model, _ = self.distribute(model, None, reduction, plan)
        gather_unplaced(created)
        Heap.free_idle()  # DTensor would never use the buffers of the broadcasts again.
        return model

    def stepper(
        self, model: Any, optimizer: Any, loss_fn: Callable[[Any, Any], Tensor], distributed: bool
    ) -> Callable[[Any], Step]:
        def weights() -> dict[str, Any]:
            # Keras numbers unnamed layers through the whole process, so the twin's paths may differ.
            described = STRUCTURE.describe(model)
            if distributed or len(described) != len(self._stepped_paths):
                self._stepped_paths = [each.parameter.path for each in described]
            return dict(zip(self._stepped_paths, (each.variable for each in described), strict=True))

        def train(batch: Any) -> tuple[Tensor, dict[str, Tensor]]:
            with tf.GradientTape() as tape:
                loss = loss_fn(model, batch)
            trainable = {path: variable for path, variable in weights().items() if variable.trainable}
            found = tape.gradient(loss, trainable)
            gradients = {path: dense(found[path]) for path in trainable if found[path] is not None}
            optimizer.apply(list(gradients.values()), [trainable[path] for path in gradients])
            return loss, gradients

        # DTensor compiles each eager op on its own, which takes longer than a whole function.
        run = tf.function(train) if distributed and self.rows is not None else train

        def step(batch: Any) -> Step:
            with contextlib.nullcontext() if distributed else tags.plain():
                loss, gradients = run(batch)
            return Step(loss, gradients, weights())

        return step

    def value_and_grad(self, loss_fn: Callable[..., Any], has_aux: bool) -> Callable[..., Any]:
        @tf.autograph.experimental.do_not_convert
        @functools.wraps(loss_fn, updated=())
        def evaluate(model: Any, /, *args: Any, **kwargs: Any) -> Any:
            leaves, rebuild = nest.flatten(self.ops, model)
            leaves = [as_source(self.ops, model, leaf, "value_and_grad") for leaf in leaves]
            with tf.GradientTape() as tape:
                tape.watch([x for x in map(storage, leaves) if tf.is_tensor(x) and x.dtype.is_floating])
                value = _private.with_autograph(loss_fn)(rebuild(leaves), *args, **kwargs)
            loss, _ = self.split_loss(value, has_aux, _is_float_scalar)
            # Only now, because the call may have built the model.
            wanted = _sources(leaves)
            sources = tf.nest.flatten(wanted)
            stores = [storage(source) for source in sources]
            if self.ops.is_global(loss):  # It spans the processes already, and so do its gradients.
                with local_gradients():
                    gradients = list(map(self._laid_out, sources, tape.gradient(loss, stores)))
            else:
                reductions = [found or _MEAN for found in self._replicas.reductions(sources)]
                gradients = differentiate(self._comm, reductions, tape.gradient, loss, stores, None)
                value = self.average_scalars(value, self._is_own_scalar)
            self._replicas.drift.note_step(sources)
            return value, rebuild(tf.nest.pack_sequence_as(wanted, gradients))

        return evaluate

    def watch_gradients(self, tell: Callable[[], None]) -> None:
        if self._replicas.drift.tell is None:
            self._patches.enter_context(self._replicas.drift.reporting(tell))

    def defers(self, model: Any) -> bool:
        sources = tf.nest.flatten(_sources(nest.flatten(self.ops, model)[0]))
        return any(found and found.defer for found in self._replicas.reductions(sources))

    def flush(self, model: Any) -> Any:
        leaves, rebuild = nest.flatten(self.ops, model)
        wanted = _sources(leaves)
        sources = tf.nest.flatten(wanted)
        reductions = [r if r and r.defer else None for r in self._replicas.reductions(sources)]
        return rebuild(tf.nest.pack_sequence_as(wanted, flush(self._peers, sources, reductions)))

    def fingerprint(self, tensor: Tensor) -> Any:
        tensor = as_seeded(tensor)
        if self.ops.on_cpu(tensor) or tensor.dtype == tf.string:
            return super().fingerprint(tensor)
        with tf.init_scope():
            return list(map(self.ops.to_numpy, self._leaving_a_gpu(tensor)))

    def traced_fingerprints(self, field: Any) -> list[Tensor]:
        parts = list(filter(tf.is_symbolic_tensor, tf.nest.flatten(field, expand_composites=True)))
        if parts and any(graph.name.startswith("Dataset_") for graph in _private.graphs_being_traced()):
            raise UnsupportedError(
                "shard_batch: a batch that leaves a tf.data function would be only this rank's rows, and no "
                "longer act as the whole batch. Pass the dataset to rt.shard_batches."
            )
        if parts and _private.in_xla():
            raise UnsupportedError(
                "shard_batch: XLA cannot compare a batch between ranks. Shard it before calling the function "
                "that has jit_compile=True."
            )
        if self.rows is not None:  # Whatever enters a function beside DTensors is compared at its call.
            return []
        parts = list(map(hashed_strings, parts))
        return [each for t in parts for each in ([t] if self.ops.on_cpu(t) else self._leaving_a_gpu(t))]

    def terms_of_mean(self, values: Any, weight: Any) -> tuple[Callable[[Tensor], Tensor], Any, Any]:
        if any(isinstance(tags.seen_tag(each), tags.Rows) for each in (values, weight)):
            return terms_of_mean(self._comm, values, weight)
        return self.sum_over_batch, values, weight

    def sum_over_batch(self, partial: Tensor) -> Tensor:
        if self.ops.is_global(partial) or self.ops.is_total(partial):
            return partial
        is_of_a_batch = tags.seen_tag(partial) is tags.Mark.OWN
        with tags.plain():
            return tags.tagged(super().sum_over_batch(partial), tags.Mark.TOTAL if is_of_a_batch else None)

    @property
    def batches_look_whole(self) -> bool:
        return self.rows is not None or self._peers.size > 1

    def shard_rows(self, rows: Tensor | np.ndarray) -> Tensor:
        rows = rows if self._peers.size == 1 else self._as_data(rows)
        return self._looking_whole(super().shard_rows(rows))

    def join_rows(self, own: Tensor | np.ndarray) -> Tensor:
        return self._looking_whole(super().join_rows(own))

    def watch_order(self, source: Any, shares: int) -> Callable[[], int]:
        return shuffles.watching(source, shares)

    def mark_padding(self, batch: Any, real: np.ndarray) -> Any:
        return nest.map_leaves(self.ops, lambda leaf: with_padding(self._peers, leaf, real), batch)

    def per_rank(self) -> contextlib.AbstractContextManager[None]:
        return super().per_rank() if self.rows is not None else tags.in_mode(tags.Mode.PER_RANK)

    def _leaving_a_gpu(self, tensor: Tensor) -> list[Tensor]:
        with tags.plain(), _private.stop_recording():
            return [self.sample(dense(tensor)), sum_of_bits(dense(tensor))]

    def _as_data(self, rows: Any) -> Any:
        if isinstance(tags.seen_tag(rows), tags.Rows):
            raise ArgumentError("shard_batch: this batch is sharded already. Pass it to the step as it is.")
        return as_seeded(rows)

    def _looking_whole(self, own: Tensor) -> Tensor:
        if self.rows is not None:
            totals.note_count()  # The program can read a DTensor's size unseen.
        if self.rows is not None or self._peers.size == 1 or not own.shape.rank:
            return own
        self._patch_framework()
        return as_rows(self._comm, own, [own.shape[0]] * self._peers.size)

    def _laid_out(self, source: Any, gradient: Any) -> Any:
        if gradient is None or is_sharded(source):
            return fit_gradient(source, gradient)
        return self._placer.lay_out_like(dense(gradient), dense(source))

    def _patch_framework(self) -> None:
        if not self._is_patched:
            self._is_patched = True
            self._patches.enter_context(averaging(self._comm, self._replicas))
            if self._peers.size > 1:
                self._patches.enter_context(sharing_statistics(self._comm, self._replicas.__contains__))
                self._patches.enter_context(heeding_tags(self._comm))
                self._patches.enter_context(self._replicas.drift.watching())

    def _is_own_scalar(self, leaf: Any) -> bool:
        return _is_float_scalar(leaf) and not self.ops.is_total(leaf)


def _sources(leaves: Sequence[Any]) -> list[Any]:
    return [list(x.trainable_variables) if isinstance(x, MODELS) else x for x in leaves]


def _is_float_scalar(value: Any) -> bool:
    return isinstance(value, tf.Tensor) and value.dtype.is_floating and value.shape.rank == 0
