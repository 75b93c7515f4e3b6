"""Storing a model and its optimizer as a layout says."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from distcore import ArgumentError
from distcore.allreduce import Reduction
from distcore.backend import Network, ParallelModel, Parameter
from distcore.sharding import Mesh, Tiled
from distcore_jax.guards import padded_storage
from distcore_jax.models import parameters, replicas, structure, trees
from distcore_jax.models.nnx_state import layout_of
from distcore_jax.models.splitting import Splitter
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
    def splitter(self) -> Splitter | None:
        """What knows each tensor's layout, unless the model is plain data parallel."""
        if self.layout.is_data_parallel:
            return None
        return Splitter(self.layout, self._native_mesh(self.layout.mesh), self._described)

    def check(self) -> None:
        both = self.model, self.optimizer
        if self.splitter is not None:
            for tree in both:
                self.splitter.check(tree)
        elif any(layout_of(entry.leaf) or isinstance(entry.value, Tiled) for entry in trees.entries(both)):
            raise ArgumentError(
                "distribute: another plan has laid this model out. Pass that plan, or a new model."
            )

    def store(self) -> None:
        both, splitter = (self.model, self.optimizer), self.splitter
        self._described = []  # It holds the whole arrays.
        if splitter is None:
            self.model, self.optimizer = structure.replace_leaves(both, self._replicate)
        else:
            self.model, self.optimizer = (
                splitter.apply(tree, lambda leaf: self._from_rank_0([leaf])[0]) for tree in both
            )
            for stored in splitter.parameters.values():
                padded_storage.add(stored.tiling, stored.write)
        self.registry.add(self.model, splitter.parameters if splitter else {})

    def _from_rank_0(self, leaves: list[Any]) -> list[Any]:
        return replicas.from_rank_0(self.network, self.registry.mesh.local_devices[0], leaves)

    def _replicate(self, leaves: list[Any]) -> list[Any]:
        """Give arrays and numbers rank 0's values, and make the arrays global."""
        everywhere = NamedSharding(self.registry.mesh, PartitionSpec())
        return [
            replicas.place(leaf, everywhere, "distribute") if structure.is_array(leaf) else leaf
            for leaf in self._from_rank_0(leaves)
        ]
