"""Training with an ordinary backward and optimizer, on a `Mesh` and through an `AllReduceAlgorithm`."""

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from distcore import ArgumentError, Plan
from distcore.allreduce import Reduction
from distcore.backend import Feed, Network, Placement, Step, Training
from distcore.backend.draws import Generator
from distcore.tensors import Tensor, nest
from distcore_torch import patches
from distcore_torch._private import backward_id, shard_of, uncompiled, untraced
from distcore_torch.input import feeding
from distcore_torch.input.generators import default_generators, share_sampler_order
from distcore_torch.models.hooks import follow_gpu_thread
from distcore_torch.models.parameters import describe
from distcore_torch.models.sharded_init import ShardedInit
from distcore_torch.models.structure import Model
from distcore_torch.parallel.data.buckets import average_now
from distcore_torch.parallel.data.reducer import Reducers
from distcore_torch.parallel.model import Models, NewModel
from distcore_torch.rows import history, scope
from distcore_torch.rows.batches import BatchAxes, Batches, with_padding
from distcore_torch.rows.calls import map_nested
from distcore_torch.rows.rules import reductions
from distcore_torch.rows.tensor import Rows
from distcore_torch.rows.total import Total, as_total
from distcore_torch.sharding import TorchSharding

_MEAN = Reduction("mean")
_SAMPLE = 64
_numbers = itertools.count()


class TorchTraining(Training):
    def __init__(
        self,
        network: Network,
        placement: Placement,
        device: torch.device,
        reducers: Reducers,
        sharding: TorchSharding,
    ) -> None:
        super().__init__(network, placement)
        self._device = device
        self._reducers = reducers
        self._sharding = sharding
        self.batches = Batches(self, reducers.join)
        reducers.take_comparison = self.batches.take_comparison
        self._models = Models(sharding, reducers, self.batches, device)
        self._watch: contextlib.ExitStack | None = None
        self._number = next(_numbers)
        _TOTALS[self._number] = self._total
        if network.world_size > 1:
            share_sampler_order()
        if device.type == "cuda":
            follow_gpu_thread()

    def close(self) -> None:
        """Make distributed models ordinary again, unless they are sharded."""
        self._models.close()
        self._reducers.close()
        self.batches.close()
        _TOTALS.pop(self._number, None)
        if self._watch is not None:
            self._watch.close()

    def distribute(self, model: Any, optimizer: Any, reduction: Reduction, plan: Plan) -> tuple[Any, Any]:
        return self._distribute(Model(self.ops, model, "distribute"), optimizer, reduction, plan), optimizer

    def create(self, factory: Callable[[], Any], reduction: Reduction, plan: Plan) -> Any:
        init = (
            ShardedInit(self.network.world()) if self.network.world_size > 1 and plan.splits_model else None
        )
        model = factory() if init is None else init.build(factory)
        return self._distribute(Model(self.ops, model, "create"), None, reduction, plan, init)

    def _distribute(
        self, model: Model, optimizer: Any, reduction: Reduction, plan: Plan, init: ShardedInit | None = None
    ) -> Any:
        self.parallelize(NewModel(self._models, model, reduction, optimizer, init), plan)
        return model.value

    def value_and_grad(self, loss_fn: Callable[..., Any], has_aux: bool) -> Callable[..., Any]:
        def evaluate(model: Any, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
            parts = Model(self.ops, model, "value_and_grad")
            parts.require_gradients(in_place=False)
            with torch.enable_grad():
                loss, aux = self.split_loss(loss_fn(parts.value, *args, **kwargs), has_aux, _is_loss)
                shared = self.ops.is_global(loss)
                loss = self._sharding.dtensors.whole(loss) if shared else loss
                self._differentiate(loss, [p for p in parts.parameters() if p.requires_grad])
            # A global loss is the same on all ranks already. One rank's may be a constant on the CPU.
            mean, aux = self._average_scalars(None if shared else loss.to(self._device), aux)
            loss = loss.detach() if shared else mean.to(loss.device)
            return ((loss, aux) if has_aux else loss), parts.gradients()

        return evaluate

    def stepper(
        self, model: Any, optimizer: Any, loss_fn: Callable[[Any, Any], Tensor], distributed: bool
    ) -> Callable[[Any], Step]:
        parts = Model(self.ops, model, "compare")
        parts.require_gradients(in_place=True)
        parts.move(self._device)
        parameters = {each.path: each.tensor for each in describe(parts.by_path())}

        def step(batch: Any) -> Step:
            for parameter in parameters.values():
                parameter.grad = None
            if not distributed:
                batch = nest.map_leaves(self.ops, lambda tensor: tensor.to(self._device), batch)
            loss = loss_fn(parts.value, batch)
            loss.backward()
            gradients = {path: p.grad.clone() for path, p in parameters.items() if p.grad is not None}
            optimizer.step()
            state = parameters | parts.buffers()
            return Step(loss.detach(), gradients, {path: tensor.detach() for path, tensor in state.items()})

        return step

    def defers(self, model: Any) -> bool:
        return bool(self._reducers.deferring(Model(self.ops, model, "gradients").parameters()))

    def flush(self, model: Any) -> Any:
        parts = Model(self.ops, model, "flush_gradients")
        self._reducers.flush(parts.parameters())
        return parts.gradients()

    def no_sync(self) -> contextlib.AbstractContextManager[None]:
        return self._reducers.syncing(False)

    def gradients_in(self, tree: Any) -> Any:
        if isinstance(tree, torch.nn.Module):
            return Model(self.ops, tree, "gradients").gradients()
        return nest.map_leaves(
            self.ops, lambda x: self.gradients_in(x) if isinstance(x, torch.nn.Module) else x, tree
        )

    def keep_gradients(self, model: Any, gradients: Any) -> None:
        Model(self.ops, model, "accumulate").set_gradients(gradients)

    @torch.no_grad()
    def sum_of_squares(self, gradients: Sequence[Tensor]) -> Tensor:
        groups: dict[Any, list[Tensor]] = defaultdict(list)
        for gradient in gradients:
            place = None
            if described := self._sharding.describe(gradient):
                gradient, spec = described
                place = spec.mesh, tuple(sorted(spec.used_axes))
            local = shard_of(gradient)
            values = local.coalesce().values() if local.is_sparse else local
            groups[place].append(torch.view_as_real(values) if values.is_complex() else values)
        total = 0
        for place, shards in groups.items():
            own = super().sum_of_squares(shards)
            total += self._sharding.dtensors.adder(*place)(own) if place and place[1] else own
        return total

    @torch.no_grad()
    def scale(self, gradient: Tensor, factor: Tensor) -> Tensor:
        shard_of(gradient).mul_(factor)
        return gradient

    def shard_rows(self, rows: Tensor | np.ndarray) -> Tensor:
        # As a view, a batch that is changed in place would change only this rank's rows of its source.
        own = super().shard_rows(rows).to(self._device, copy=torch.is_tensor(rows))
        batch = self.batches.looking_whole(own, self._axes(), True)
        is_on_host = isinstance(rows, np.ndarray) or (rows.is_cpu and rows.layout is torch.strided)
        if type(batch) is Rows and is_on_host:  # A few values show if ranks go on with different batches.
            flat = rows.reshape(-1)
            batch.history = history.after(None, [str(self.digest(flat[:: len(flat) // _SAMPLE | 1]))])
        return batch

    def join_rows(self, own: Tensor | np.ndarray) -> Tensor:
        return self.batches.looking_whole(super().join_rows(own).to(self._device), self._axes(), False)

    def mark_fields(self, tensors: Mapping[str, Any]) -> None:
        for path, rows in tensors.items():
            if type(rows) is Rows:
                rows.history = history.after(None, [path, rows])

    def mark_padding(self, batch: Any, real: np.ndarray) -> Any:
        return map_nested(lambda rows: with_padding(rows, real), batch)

    def per_rank(self) -> contextlib.AbstractContextManager[None]:
        return scope.per_rank()

    def terms_of_mean(self, values: Any, weight: Any) -> tuple[Callable[[Tensor], Tensor], Any, Any]:
        if type(values) is Rows or type(weight) is Rows:
            return reductions.terms_of_mean(self.ops, values, weight)
        is_added_up = type(values) is Total and not scope.now.local
        return as_total if is_added_up else self.sum_over_batch, values, weight

    def _axes(self) -> BatchAxes:
        return None if self.rows is None else (self.rows.mesh, self.rows.axes_of(0))

    def watch_gradients(self, tell: Callable[[], None]) -> None:
        def watched(original: Callable[..., Any]) -> Callable[..., Any]:
            def run(*args: Any, **kwargs: Any) -> Any:
                # A reentrant checkpoint's is part of another, and the compiler's only traces.
                if backward_id() < 0 and not torch.compiler.is_compiling():
                    tell()
                return original(*args, **kwargs)

            return uncompiled(run)

        if self._watch is None:
            untraced(tell)
            self._watch = contextlib.ExitStack()
            self._watch.enter_context(patches.RUN_BACKWARD.installed(watched))

    def shard_source(self, source: Any, feed: Feed) -> Any:
        if not feeding.picks_rows(source):
            return feed
        return feeding.OwnRows(source, feed, self, self._device)

    @property
    def batches_look_whole(self) -> bool:
        return True

    def place_whole(self, value: Tensor | np.ndarray) -> Tensor:
        return super().place_whole(value).to(self._device)

    def fingerprint(self, tensor: Tensor) -> Any:
        return super().fingerprint(tensor), None if tensor.is_cpu else feeding.sum_of_bits(tensor)

    def generators(self) -> Mapping[str, Generator]:
        return default_generators(self._device)

    def sum_over_batch(self, partial: Tensor) -> Tensor:
        if self.network.world_size == 1:
            return partial
        if torch.compiler.is_compiling():
            return _compiled_total(partial, self._number, False)
        total = self._reducers.total(self.batch_peers(), partial)
        if self.rows is not None and total.requires_grad:
            total.register_hook(self._check_gradient)
        return as_total(total)

    @untraced
    def _check_gradient(self, gradient: Tensor | None) -> None:
        """Such a loss could be differentiated, but its ``item()`` would be only this rank's term of it."""
        if gradient is not None and self.ops.is_global(gradient):
            raise ArgumentError(
                "The loss mixes rt.mean with a DTensor, such as a penalty on sharded parameters. Call "
                "full_tensor() on that term, or compute it inside the model's forward."
            )

    @untraced
    def _total(self, tensor: Tensor, backward: bool) -> Tensor:
        return self._reducers.add_up(self.batch_peers(), tensor, backward)

    @untraced
    def _differentiate(self, loss: torch.Tensor, parameters: list[torch.Tensor]) -> None:
        for parameter in parameters:
            parameter.grad = None
        if self.network.world_size > 1 or not loss.requires_grad:
            # Through the anchor, a rank whose loss is a constant still runs a backward and takes part.
            anchor = loss.new_zeros((), requires_grad=True)
            anchor.register_post_accumulate_grad_hook(self._join)
            loss = loss + anchor
        with self._reducers.syncing(True):
            loss.backward()
        for parameter in filter(self.ops.is_global, parameters):
            if parameter.grad is not None:
                parameter.grad = self._sharding.dtensors.like(parameter.grad, parameter)
        others = [p for p in parameters if not self._reducers.covers(p)]
        if others and self.network.world_size > 1:
            average_now(self.network.world(), others, _MEAN)

    def _join(self, anchor: torch.Tensor) -> None:
        self._reducers.join()

    @untraced
    def _average_scalars(self, *values: Any) -> Any:
        values = nest.map_leaves(self.ops, lambda x: x.detach() if torch.is_tensor(x) else x, values)
        return values if self.network.world_size == 1 else self.average_scalars(values, _is_scalar)


def _is_loss(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and _is_scalar(value)


def _is_scalar(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return bool(value.ndim == 0 and value.is_floating_point())
    return isinstance(value, float | np.floating)


# The one collective that torch.compile keeps inside a graph

_TOTALS: dict[int, Callable[[torch.Tensor, bool], torch.Tensor]] = {}
"""Each open runtime's sum over its ranks. A graph holds only the number under which to find it."""


@torch.library.custom_op("distcore::total", mutates_args=())
def _compiled_total(partial: torch.Tensor, number: int, backward: bool) -> torch.Tensor:
    """Sum over the ranks. As an operator, this lets `Runtime.mean` compile without a graph break."""
    return _TOTALS[number](partial, backward)


def _remember_number(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    ctx.number = inputs[1]


_compiled_total.register_fake(lambda partial, number, backward: partial.new_empty(partial.shape))
_compiled_total.register_autograd(
    lambda ctx, gradient: (_compiled_total(gradient, ctx.number, True), None, None),
    setup_context=_remember_number,
)
