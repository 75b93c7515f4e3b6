"""Laying a model and its optimizer out on the ranks."""

import functools
import weakref
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from distcore.allreduce import Reduction
from distcore.backend import heap
from distcore.errors import ArgumentError, UnsupportedError
from distcore.plans import Layout
from distcore_torch import _private
from distcore_torch.models import batch_norm, optimizers, replicas, wrapping
from distcore_torch.models.copies import Copies
from distcore_torch.models.creation import Parking
from distcore_torch.models.newcomers import Watch
from distcore_torch.models.parameters import Held
from distcore_torch.models.reducer import Reducers
from distcore_torch.models.structure import Model, check_values, differentiable
from distcore_torch.rows.batches import Batches
from distcore_torch.rows.modules import ModelCalls
from distcore_torch.rows.streams import drops_out
from distcore_torch.sharding import TorchSharding

if TYPE_CHECKING:
    from distcore_torch.models.stored import Stored


class Distributor:
    """Under a layout that splits nothing, parameters stay ordinary tensors. Otherwise all become DTensors."""

    def __init__(
        self, sharding: TorchSharding, reducers: Reducers, batches: Batches, device: torch.device
    ) -> None:
        self._sharding = sharding
        self._network = sharding.network
        self._reducers = reducers
        self._batches = batches
        self._device = device
        self._wrapped: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._watches: weakref.WeakSet[Watch] = weakref.WeakSet()
        self._copies: Copies | None = None

    def close(self) -> None:
        """Make the modules that are not sharded ordinary again."""
        if self._copies is not None:
            self._copies.close()
        for watch in self._watches:
            watch.stop()
        for module in self._wrapped:
            wrapping.unwrap(module)

    def distribute(
        self,
        model: Model,
        held: Sequence[Held],
        layout: Layout,
        optimizer: Any,
        reduction: Reduction,
        parking: Parking | None = None,
    ) -> None:
        """Give every rank its share of rank 0's state. `parking` has the memory of a model just created."""
        if optimizer is not None:
            self._check_optimizer(optimizer, model.parameters())
        world = self._network.world()
        kept = self._keep([each for each in held if world.ops.is_global(each.tensor)], layout, reduction)
        fresh = [each for each in held if not world.ops.is_global(each.tensor)]
        is_split = not all(spec.is_replicated for spec in layout.specs.values())
        conversion = None
        if is_split:
            from distcore_torch.models.conversion import Conversion  # DTensor is slow to import.

            conversion = Conversion(fresh, model.buffers(), layout, self._sharding, reduction)
        replicas.check_same(world, {n: t for n, t in model.state().items() if not world.ops.is_global(t)})
        if optimizer is not None and not kept:
            replicas.broadcast_optimizer(world, optimizer, self._device)
        stored = [*kept, *(conversion.run(parking) if conversion else ())]
        if parking is not None:
            parking.finish()
        model.move(self._device)
        replicas.broadcast_tensors(world, [t for t in model.state().values() if not world.ops.is_global(t)])
        if optimizer is not None:
            optimizers.repoint(optimizer)
            optimizers.move_state(optimizer)
        if self._device.type == "cpu":
            heap.keep_freed_memory()
        self._reduce(model.parameters(), layout, reduction)
        self._start(model, stored, layout, reduction)

    def _keep(self, sharded: Sequence[Held], layout: Layout, reduction: Reduction) -> list["Stored"]:
        """Accept parameters that are laid out so already, and make their copies rank 0's again."""
        stored: list[Any] = [getattr(each.tensor, "stored", None) for each in sharded]
        for each, known in zip(sharded, stored, strict=True):
            if known is None or not known.is_under(layout, each.path, self._sharding):
                raise UnsupportedError(
                    f"distribute: {each.path} is a DTensor that this plan and runtime did not make. "
                    "Pass the model before it is sharded."
                )
        for known in stored:
            known.reduction = reduction
        if copies := [_private.shard_of(each.tensor) for each in sharded if not _is_scattered(each.tensor)]:
            replicas.broadcast_tensors(stored[0].batch, copies)
        return stored

    def _start(self, model: Model, stored: Sequence["Stored"], layout: Layout, reduction: Reduction) -> None:
        """Wrap the modules, now and whenever the program has given the model new ones."""
        self._install(model, stored, layout)
        for root in model.modules() if self._network.world_size > 1 else ():
            alone = Model(self._network.ops, root, "distribute")
            take_in = functools.partial(self._take_in, alone, stored, layout, reduction)
            self._watches.add(Watch(root, take_in, always=bool(stored)))
            self._copies = self._copies or Copies(self._network.world())
            self._copies.follow(root.modules())

    def _take_in(
        self,
        model: Model,
        stored: Sequence["Stored"],
        layout: Layout,
        reduction: Reduction,
        newcomers: Mapping[str, torch.Tensor],
    ) -> None:
        """Give every rank the new parameters and buffers of rank 0. They stay whole."""
        world = self._network.world()
        ordinary = {name: tensor for name, tensor in newcomers.items() if not world.ops.is_global(tensor)}
        check_values(ordinary)
        replicas.check_same(world, ordinary)
        model.move(self._device)
        # Through `data`, since a graph may have saved them.
        replicas.broadcast_tensors(world, [tensor.data for tensor in ordinary.values()])
        self._reduce([t for t in newcomers.values() if isinstance(t, nn.Parameter)], layout, reduction)
        self._start(model, stored, layout, reduction)

    def _install(self, model: Model, stored: Sequence["Stored"], layout: Layout) -> None:
        """Make the modules compute as one device would."""
        if self._network.world_size == 1:
            return
        modules = list(dict.fromkeys(module for root in model.modules() for module in root.modules()))
        group = self._batches.group(None if layout.is_data_parallel else (layout.mesh, layout.batch_axes))
        calls = ModelCalls(
            group, self._batches, any(map(drops_out, modules)), any(s.model_cuts for s in stored)
        )
        for module in modules:
            wrapping.unwrap(module)
            if batch_norm.is_layer(module) and (group.size > 1 or type(module) is nn.SyncBatchNorm):
                wrapping.wrap(module, functools.partial(batch_norm.over_global_batch, group.total))
            wrapping.wrap(module, calls)
        if stored:
            from distcore_torch.models.splitting import install

            install(model.modules(), stored, layout, self._sharding)
        else:
            self._wrapped.update(modules)

    def _reduce(self, parameters: Sequence[torch.Tensor], layout: Layout, reduction: Reduction) -> None:
        """Have those gradients averaged that no reduce-scatter averages."""
        averaged = [p for p in parameters if differentiable(p) and not _is_scattered(p)]
        self._reducers.along(layout).add(averaged, reduction)

    def _check_optimizer(self, optimizer: Any, parameters: list[torch.Tensor]) -> None:
        if not isinstance(optimizer, torch.optim.Optimizer):
            raise ArgumentError(
                f"distribute: the optimizer is a {type(optimizer).__name__}. Pass a torch.optim.Optimizer."
            )
        optimizers.repoint(optimizer)
        own = set(map(id, parameters))
        held = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        if foreign := [p for p in held if id(p) not in own and not self._reducers.covers(p)]:
            raise ArgumentError(
                f"distribute: {len(foreign)} of the optimizer's {len(held)} parameters are not in the model, "
                f"such as one of shape {tuple(foreign[0].shape)}. Build the optimizer from this model's "
                "parameters, or distribute the others first."
            )


def _is_scattered(parameter: torch.Tensor) -> bool:
    return bool(getattr(parameter, "is_scattered", False))
