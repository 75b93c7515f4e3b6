"""Data-parallel training with an ordinary backward and an ordinary optimizer."""

import contextlib
import functools
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from distcore.allreduce import Reduction
from distcore.backend import Network, Training
from distcore.errors import ArgumentError
from distcore.runtime import collectives
from distcore.runtime.operands import Operands
from distcore.tensors import Tensor, nest
from distcore_torch import compiling, state
from distcore_torch._private import untraced
from distcore_torch.buckets import Averaging
from distcore_torch.models import Model, differentiable
from distcore_torch.reducer import Reducer
from distcore_torch.sharding import TorchSharding

_SUM, _MEAN = Reduction("sum"), Reduction("mean")
_numbers = itertools.count()


class TorchTraining(Training):
    def __init__(
        self, network: Network, device: torch.device, reducer: Reducer, sharding: TorchSharding
    ) -> None:
        super().__init__(network)
        self._device = device
        self._reducer = reducer
        self._sharding = sharding
        self._reduction = _MEAN
        self._number = next(_numbers)
        compiling.TOTALS[self._number] = self._total

    def close(self) -> None:
        """Make distributed models ordinary again."""
        self._reducer.close()
        compiling.TOTALS.pop(self._number, None)

    def distribute(self, model: Any, optimizer: Any, reduction: Reduction) -> tuple[Any, Any]:
        parts = Model(self.ops, model, "distribute")
        parts.check_distributable()
        parts.require_gradients(in_place=True)
        if optimizer is not None:
            self._check_optimizer(optimizer, parts.parameters())
        parts.move(self._device)
        peers = self.network.world()
        tensors = parts.state()
        state.check_same(peers, tensors)
        state.broadcast_tensors(peers, list(tensors.values()))
        if optimizer is not None:
            state.broadcast_optimizer(peers, optimizer, self._device)
        self._reducer.add(list(filter(differentiable, parts.parameters())), reduction)
        self._reduction = reduction
        return parts.value, optimizer

    def value_and_grad(self, loss_fn: Callable[..., Any], has_aux: bool) -> Callable[..., Any]:
        def evaluate(model: Any, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
            parts = Model(self.ops, model, "value_and_grad")
            parts.require_gradients(in_place=False)
            with torch.enable_grad():
                loss, aux = _split(loss_fn(parts.value, *args, **kwargs), has_aux)
                shared = self.ops.is_global(loss)
                loss = self._sharding.dtensors.whole(loss) if shared else loss
                self._differentiate(loss, [p for p in parts.parameters() if p.requires_grad])
            # A global loss is the same on all ranks already.
            mean, aux = self._average_scalars(None if shared else loss, aux)
            loss = loss.detach() if shared else mean
            return ((loss, aux) if has_aux else loss), parts.gradients()

        return evaluate

    def no_sync(self) -> contextlib.AbstractContextManager[None]:
        return self._reducer.syncing(False)

    def shard_rows(self, rows: Tensor | np.ndarray) -> Tensor:
        return super().shard_rows(rows).to(self._device)

    def sum_over_batch(self, partial: Tensor) -> Tensor:
        if self.network.world_size == 1:
            return partial
        if torch.compiler.is_compiling():
            return compiling.total(partial, self._number, False)
        return self.ops.linear(self._total, functools.partial(self._total, backward=True), partial)

    @untraced
    def _total(self, tensor: Tensor, backward: bool = False) -> Tensor:
        """Sum a tensor over the ranks, outside autograd."""
        if backward:
            self._reducer.join()
        return _SUM(self.network.world(), [self.ops.operand(tensor)])[0]

    def _check_optimizer(self, optimizer: Any, parameters: list[torch.Tensor]) -> None:
        if not isinstance(optimizer, torch.optim.Optimizer):
            raise ArgumentError(
                f"distribute: the optimizer is a {type(optimizer).__name__}. Pass a torch.optim.Optimizer."
            )
        own = set(map(id, parameters))
        held = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        if foreign := [p for p in held if id(p) not in own and not self._reducer.has(p)]:
            raise ArgumentError(
                f"distribute: {len(foreign)} of the optimizer's {len(held)} parameters are not in the model, "
                f"such as one of shape {tuple(foreign[0].shape)}. Build the optimizer from this model's "
                "parameters, or distribute the others first."
            )

    @untraced
    def _differentiate(self, loss: torch.Tensor, parameters: list[torch.Tensor]) -> None:
        for parameter in parameters:
            parameter.grad = None
        # Through the anchor, a rank whose loss is a constant still runs a backward and takes part.
        anchor = loss.new_zeros((), requires_grad=True)
        anchor.register_post_accumulate_grad_hook(self._join)
        with self._reducer.syncing(True):
            (loss + anchor).backward()
        for parameter in filter(self.ops.is_global, parameters):
            if parameter.grad is not None:
                parameter.grad = self._sharding.dtensors.like(parameter.grad, parameter)
        others = [p for p in parameters if not self._reducer.has(p) and not self.ops.is_global(p)]
        if others and self.network.world_size > 1:
            averaging = Averaging(self.network.world(), others, [self._reduction] * len(others))
            gradients = {i: p.grad for i, p in enumerate(others) if p.grad is not None}
            averaging.finish(gradients, gradients)
            for i, gradient in averaging.results.items():
                others[i].grad = gradient

    def _join(self, anchor: torch.Tensor) -> None:
        self._reducer.join()

    @untraced
    def _average_scalars(self, *values: Any) -> Any:
        leaves, rebuild = nest.flatten(self.ops, values)
        leaves = [leaf.detach() if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]
        own = {i: x for i, x in enumerate(leaves) if _is_scalar(x) and not self.ops.is_global(x)}
        scalars = Operands(self.ops, "value_and_grad", own)
        means = collectives.all_reduce(self.network.world(), scalars, _MEAN, None, False)
        return rebuild([means.get(i, leaf) for i, leaf in enumerate(leaves)])


def _is_scalar(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return bool(value.ndim == 0 and value.is_floating_point())
    return isinstance(value, float | np.floating)


def _split(output: Any, has_aux: bool) -> tuple[torch.Tensor, Any]:
    """Return the loss and the auxiliary values in what a loss function returned."""
    pair = isinstance(output, tuple | list) and len(output) == 2
    if has_aux and not pair:
        raise ArgumentError(
            f"value_and_grad: the result is a {type(output).__name__}. With has_aux, return (loss, aux)."
        )
    loss, aux = output if has_aux else (output, None)
    if isinstance(loss, torch.Tensor) and _is_scalar(loss):
        return loss, aux
    found = f"{loss.dtype} of shape {tuple(loss.shape)}" if torch.is_tensor(loss) else type(loss).__name__
    remedy = "Pass has_aux=True" if pair and not has_aux else "Return a float scalar, such as rt.mean(losses)"
    raise ArgumentError(f"value_and_grad: the loss is a {found}. {remedy}.")
