"""Storing a model and its optimizer as a layout says."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from distcore import ArgumentError, UnsupportedError
from distcore.allreduce import Reduction
from distcore.backend import Network, ParallelModel, Parameter, Tiling
from distcore.sharding import Mesh, ShardingSpec, Tiled
from distcore_jax.guards import padded_storage
from distcore_jax.models import nnx_state, parameters, replicas, structure, trees
from distcore_jax.models.optimizers import LaidOutTransformation, Layouts
from distcore_jax.models.sharded_parameter import ParameterLayout
from distcore_jax.models.trees import Entry
from distcore_jax.parallel.registry import Registry


class JaxModel(ParallelModel):
    """Arrays are values, so `store` replaces `model` and `optimizer`, and steps leave notes in `registry`."""

    techniques = "distcore_jax.parallel"

    def __init__(
        self,
        network: Network,
        registry: Registry,
        native_mesh: Callable[[Mesh], jax.sharding.Mesh],
        model: Any,
        optimizer: Any,
        reduction: Reduction,
    ) -> None:
        self.network, self.registry, self._native_mesh = network, registry, native_mesh
        self.model, self.optimizer, self.reduction = model, optimizer, reduction
        self._described = parameters.describe(model)

    def parameters(self) -> list[Parameter]:
        return [parameter for parameter, _ in self._described]

    @functools.cached_property
    def layouts(self) -> Layouts | None:
        """How each tensor is stored, unless the model is plain data parallel."""
        if (layout := self.layout).is_data_parallel:
            return None
        mesh = self._native_mesh(layout.mesh)

        def stored(shape: tuple[int, ...], spec: ShardingSpec) -> ParameterLayout:
            spec = ShardingSpec(spec.mesh, (None,) * len(shape)) if 0 in shape else spec
            return ParameterLayout(Tiling(shape, spec), mesh, layout.batch_axes, layout.reshard_after_forward)

        by_path = {
            entry.path: stored(parameter.shape, layout.specs[parameter.path])
            for parameter, group in self._described
            for entry in group
        }
        return Layouts(by_path, stored((), ShardingSpec.replicated(layout.mesh)))

    def check(self) -> None:
        for entry in (*trees.entries(self.model), *trees.entries(self.optimizer)):
            is_hijax = trees.is_variable(entry.leaf) and entry.leaf.get_metadata("hijax", False)
            if self.layouts is None:
                if nnx_state.layout_of(entry.leaf) or isinstance(entry.value, Tiled):
                    raise ArgumentError(
                        "distribute: another plan has laid this model out. Pass that plan, or a new model."
                    )
            elif is_hijax or isinstance(entry.value, jax.Ref):
                raise UnsupportedError(
                    f"distribute: {'.'.join(entry.path)!r} is a reference, which this plan cannot lay out. "
                    "Pass arrays, or NNX variables that hold arrays."
                )
            elif trees.is_tensor(entry.value):
                self.layouts.of(entry).holds(entry.value)

    def store(self) -> None:
        both, layouts = (self.model, self.optimizer), self.layouts
        self._described = []  # It holds the whole arrays.
        if layouts is None:
            self.model, self.optimizer = structure.replace_leaves(both, self._replicate)
        else:
            self.model, self.optimizer = (self._split(tree, layouts) for tree in both)
            for stored in layouts.parameters.values():
                padded_storage.add(stored.tiling, stored.write)
        self.registry.add(self.model, layouts.parameters if layouts else {})

    def _split(self, tree: Any, layouts: Layouts) -> Any:
        """Lay out a model or an optimizer, one tensor at a time. What is laid out already stays."""

        def place(value: Any, stored: ParameterLayout | None = None) -> Any:
            if not trees.is_tensor(value):
                return self._from_rank_0([value])[0]
            stored = stored or layouts.replicated(value.shape)
            if stored.holds(value):
                if isinstance(value, Tiled) or value.sharding == stored.sharding:
                    return value
                if not value.is_fully_replicated:  # The same layout, spelt in another way.
                    return stored.write(value)
            return stored.place(self._from_rank_0([value])[0])

        def lay_out(entry: Entry) -> Any:
            leaf, value = entry.leaf, entry.value
            if trees.is_transformation(leaf):
                return LaidOutTransformation(leaf, layouts)
            stored = layouts.of(entry) if trees.is_tensor(value) else None
            if not trees.is_variable(leaf):
                return place(value, stored)
            if stored and (entry.path in layouts.parameters or stored.tiling.is_padded):
                nnx_state.give_layout(leaf, stored)
            leaf.set_raw_value(place(value, stored) if stored else jax.tree.map(place, value))
            return leaf

        tree = trees.replace(tree, lay_out)
        if dataclasses.is_dataclass(tree) and trees.is_transformation(tx := getattr(tree, "tx", None)):
            # A `TrainState` keeps its transformation out of the pytree.
            return dataclasses.replace(tree, tx=LaidOutTransformation(tx, layouts))  # type: ignore[type-var]
        return tree

    def _from_rank_0(self, leaves: list[Any]) -> list[Any]:
        return replicas.from_rank_0(self.network, self.registry.mesh.local_devices[0], leaves)

    def _replicate(self, leaves: list[Any]) -> list[Any]:
        """Give arrays and numbers rank 0's values, and make the arrays global."""
        everywhere = NamedSharding(self.registry.mesh, PartitionSpec())
        return [
            replicas.place(leaf, everywhere, "distribute") if structure.is_array(leaf) else leaf
            for leaf in self._from_rank_0(leaves)
        ]
