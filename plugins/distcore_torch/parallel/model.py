"""Storing a model and its optimizer as a layout says, and installing what the techniques have prepared.

Under a layout that splits nothing, parameters stay ordinary tensors. Otherwise all become DTensors.
"""

import functools
import weakref
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from distcore import ArgumentError, UnsupportedError
from distcore.allreduce import Reduction
from distcore.backend import Heap, Layout, ParallelModel, Parameter
from distcore_torch import _private
from distcore_torch.models import replicas, wrapping
from distcore_torch.models.copies import Copies
from distcore_torch.models.new_layers import NewLayerWatch
from distcore_torch.models.parameters import ParameterRef, describe
from distcore_torch.models.retired import repoint
from distcore_torch.models.sharded_init import ShardedInit
from distcore_torch.models.structure import Model, check_values, is_scattered
from distcore_torch.rows.batches import Batches
from distcore_torch.rows.tensor import Rows
from distcore_torch.sharding import TorchSharding

if TYPE_CHECKING:
    from distcore_torch.models.sharded_parameter import ParameterLayout


class Models:
    """What the distributed models of one runtime have in common."""

    def __init__(
        self, sharding: TorchSharding, reducers: Any, batches: Batches, device: torch.device
    ) -> None:
        """`reducers` is data parallelism's `Reducers`, whose package builds on this module."""
        self.sharding, self.reducers, self.batches, self.device = sharding, reducers, batches, device
        self.world = sharding.network.world()
        self.unsharded: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._watches: weakref.WeakSet[NewLayerWatch] = weakref.WeakSet()
        self._copies: Copies | None = None

    def follow(self, root: nn.Module, watch: NewLayerWatch) -> None:
        """Notice a model's new layers and its deep copies until the runtime closes."""
        self._watches.add(watch)
        self._copies = self._copies or Copies(self.world)
        self._copies.follow(root.modules())

    def close(self) -> None:
        """Make the modules that are not sharded ordinary again."""
        if self._copies is not None:
            self._copies.close()
        for watch in self._watches:
            watch.stop()
        for module in self.unsharded:
            wrapping.unwrap(module)


class TorchModel(ParallelModel):
    """The steps of the techniques fill in `wrappers`, `units` and `on_use`."""

    techniques = "distcore_torch.parallel"

    def __init__(self, models: Models, model: Model, reduction: Reduction) -> None:
        self.models, self.model, self.reduction = models, model, reduction
        self.modules = list(dict.fromkeys(each for root in model.modules() for each in root.modules()))
        self.stored: Sequence[ParameterLayout] = ()
        """The layouts of the parameters that are DTensors."""
        self.new_parameters: Sequence[torch.Tensor] = ()
        """Those that `store` has just dealt with."""
        self.wrappers: dict[nn.Module, list[wrapping.Around]] = defaultdict(list)
        """What runs around each module's ``forward``, innermost first."""
        self.units: dict[nn.Module, Any] = {}
        """The fsdp units, by the module whose call gathers each."""
        self.on_use: list[Callable[[torch.Tensor, ParameterLayout], torch.Tensor]] = []
        """What happens to a gathered parameter before the model's code gets it."""

    def finish(self) -> None:
        if self.models.world.size == 1:
            return
        for module in self.modules:
            wrapping.unwrap(module)
            for around in self.wrappers[module]:
                wrapping.wrap(module, around)
        if self.stored:
            from distcore_torch.models.gathering import install  # DTensor is slow to import.

            install(self.modules, self.units, self.on_use)
        else:
            self.models.unsharded.update(self.modules)
        for root in self.model.modules():
            take_in = functools.partial(_take_in, self.models, root, self.reduction, self.stored, self.layout)
            self.models.follow(root, NewLayerWatch(root, take_in, always=bool(self.stored)))

    def _ordinary(self, tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        return {name: each for name, each in tensors.items() if not self.models.world.ops.is_global(each)}


class NewModel(TorchModel):
    """A model that `distribute` was given or, with the `init` that has its memory, that `create` built."""

    def __init__(
        self, models: Models, model: Model, reduction: Reduction, optimizer: Any, init: ShardedInit | None
    ) -> None:
        model.check_distributable()
        model.require_gradients(in_place=True)
        super().__init__(models, model, reduction)
        self._optimizer, self._init = optimizer, init
        self._refs = describe(model.by_path())
        self._kept = [each for each in self._refs if models.world.ops.is_global(each.tensor)]
        self._conversion: Any = None
        self._loose: dict[str, torch.Tensor] = {}
        """The optimizer's parameters that are in no distributed model. They stay whole."""

    def parameters(self) -> list[Parameter]:
        return [each.description for each in self._refs]

    def check(self) -> None:
        if self._optimizer is not None:
            self._check_optimizer()
        self.stored = list(map(self._layout_of_sharded, self._kept))
        if self.layout.split_axes:
            from distcore_torch.models.conversion import Conversion  # DTensor is slow to import.

            fresh = [each for each in self._refs if not self.models.world.ops.is_global(each.tensor)]
            buffers, sharding = self.model.buffers(), self.models.sharding
            self._conversion = Conversion(fresh, buffers, self.layout, sharding, self.reduction)
        replicas.check_same(self.models.world, self._ordinary(self.model.state()) | self._loose)

    def store(self) -> None:
        world, device, optimizer = self.models.world, self.models.device, self._optimizer
        for known in self.stored:
            known.reduction = self.reduction
        if copies := [_private.shard_of(each.tensor) for each in self._kept if not is_scattered(each.tensor)]:
            replicas.broadcast_tensors(self.stored[0].batch, copies)
        if optimizer is not None and not self._kept:
            replicas.broadcast_optimizer(world, optimizer, device)
        if self._conversion is not None:
            self.stored = [*self.stored, *self._conversion.run(self._init)]
        if self._init is not None:
            self._init.finish()
        self.model.move(device)
        if loose := list(self._loose.values()):
            Model(world.ops, loose, "distribute").move(device)
        replicas.broadcast_tensors(world, [*self._ordinary(self.model.state()).values(), *loose])
        if optimizer is not None:
            repoint(optimizer)
            replicas.move_state(optimizer)
        if device.type == "cpu":
            Heap.keep_freed_memory()
        self.new_parameters = [*self.model.parameters(), *loose]

    def _layout_of_sharded(self, ref: ParameterRef) -> "ParameterLayout":
        """Accept a parameter that has this layout already."""
        known = getattr(ref.tensor, "stored", None)
        if known is None or not known.is_under(self.layout, ref.path, self.models.sharding):
            raise UnsupportedError(
                f"distribute: {ref.path} is a DTensor that this plan and runtime did not make. "
                "Pass the model before it is sharded."
            )
        return known

    def _check_optimizer(self) -> None:
        if not isinstance(optimizer := self._optimizer, torch.optim.Optimizer):
            raise ArgumentError(
                f"distribute: the optimizer is a {type(optimizer).__name__}. Pass a torch.optim.Optimizer."
            )
        repoint(optimizer)
        own = set(map(id, self.model.parameters()))
        held = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        foreign = [p for p in held if id(p) not in own and not self.models.reducers.covers(p)]
        # One that is shaped like a parameter which nothing trains may be that of a copy or a replaced layer.
        trained = set(map(id, held))
        left_out = {p.shape for p in self.model.parameters() if p.requires_grad and id(p) not in trained}
        is_stale = own.isdisjoint(trained) or any(p.shape in left_out for p in foreign)
        if foreign and (is_stale or any(type(p) is Rows for p in foreign)):
            raise ArgumentError(
                f"distribute: {len(foreign)} of the optimizer's {len(held)} parameters are not in the model, "
                f"such as one of shape {tuple(foreign[0].shape)}. Build the optimizer from this model's "
                "parameters, or distribute the others first."
            )
        self._loose = {f"the optimizer's extra parameter {n}": each for n, each in enumerate(foreign)}
        check_values(self._loose)


class _GrownModel(TorchModel):
    """A distributed model that the program has given new layers. Their tensors stay whole."""

    new_tensors: Mapping[str, torch.Tensor]

    def parameters(self) -> list[Parameter]:
        return [each.description for each in describe(self.model.by_path())]

    def check(self) -> None:
        check_values(ordinary := self._ordinary(self.new_tensors))
        replicas.check_same(self.models.world, ordinary)

    def store(self) -> None:
        self.model.move(self.models.device)
        # Through `data`, since a graph may have saved them.
        values = [tensor.data for tensor in self._ordinary(self.new_tensors).values()]
        replicas.broadcast_tensors(self.models.world, values)
        self.new_parameters = [each for each in self.new_tensors.values() if isinstance(each, nn.Parameter)]


def _take_in(
    models: Models,
    root: nn.Module,
    reduction: Reduction,
    stored: Sequence["ParameterLayout"],
    layout: Layout,
    new_tensors: Mapping[str, torch.Tensor],
) -> None:
    grown = _GrownModel(models, Model(models.world.ops, root, "distribute"), reduction)
    grown.stored, grown.new_tensors = stored, new_tensors
    grown.apply(layout)
