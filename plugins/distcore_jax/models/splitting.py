"""Laying a model and its optimizer out by a plan that is not plain data parallelism."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import Mesh

from distcore import UnsupportedError
from distcore.backend import Layout, Parameter, Tiling
from distcore.sharding import ShardingSpec, Tiled
from distcore_jax.models import nnx_state, structure, trees
from distcore_jax.models.optimizers import LaidOutTransformation, Layouts
from distcore_jax.models.sharded_parameter import ParameterLayout
from distcore_jax.models.trees import Entry, Path


class Splitter:
    """Knows the layout of each of a model's tensors, and applies it."""

    def __init__(self, layout: Layout, mesh: Mesh, described: list[tuple[Parameter, list[Entry]]]) -> None:
        def stored(shape: tuple[int, ...], spec: ShardingSpec) -> ParameterLayout:
            spec = ShardingSpec(spec.mesh, (None,) * len(shape)) if 0 in shape else spec
            return ParameterLayout(Tiling(shape, spec), mesh, layout.batch_axes)

        self.parameters: dict[Path, ParameterLayout] = {
            entry.path: stored(parameter.shape, layout.specs[parameter.path])
            for parameter, group in described
            for entry in group
        }
        self.layouts = Layouts(self.parameters, stored((), ShardingSpec.replicated(layout.mesh)))

    def layout_of(self, entry: Entry) -> ParameterLayout:
        """Return how a tensor of the model or of its optimizer is stored."""
        if not trees.is_variable(entry.leaf) and any(map(structure.is_object, entry.owners)):
            return self.layouts.replicated(entry.value.shape)
        return self.layouts.find(entry.path, entry.value.shape)

    def check(self, tree: Any) -> None:
        """Refuse what `apply` cannot lay out, before anything has changed."""
        for entry in trees.entries(tree):
            is_special = trees.is_variable(entry.leaf) and entry.leaf.get_metadata("hijax", False)
            if is_special or isinstance(entry.value, jax.Ref):
                raise UnsupportedError(
                    f"distribute: {'.'.join(entry.path)!r} is a reference, which this plan cannot lay out. "
                    "Pass arrays, or NNX variables that hold arrays."
                )
            if trees.is_tensor(entry.value):
                self.layout_of(entry).holds(entry.value)

    def apply(self, tree: Any, from_rank_0: Callable[[Any], Any]) -> Any:
        """Lay out a model or an optimizer, one tensor at a time. What is laid out already stays."""

        def place(value: Any, stored: ParameterLayout | None = None) -> Any:
            if not trees.is_tensor(value):
                return from_rank_0(value)
            stored = stored or self.layouts.replicated(value.shape)
            if stored.holds(value):
                if isinstance(value, Tiled) or value.sharding == stored.sharding:
                    return value
                if not value.is_fully_replicated:  # The same layout, spelt in another way.
                    return stored.write(value)
            return stored.place(from_rank_0(value))

        def lay_out(entry: Entry) -> Any:
            leaf, value = entry.leaf, entry.value
            if trees.is_transformation(leaf):
                return LaidOutTransformation(leaf, self.layouts)
            stored = self.layout_of(entry) if trees.is_tensor(value) else None
            if not trees.is_variable(leaf):
                return place(value, stored)
            if stored and (entry.path in self.parameters or stored.tiling.is_padded):
                nnx_state.give_layout(leaf, stored)
            leaf.set_raw_value(place(value, stored) if stored else jax.tree.map(place, value))
            return leaf

        tree = trees.replace(tree, lay_out)
        if dataclasses.is_dataclass(tree) and trees.is_transformation(tx := getattr(tree, "tx", None)):
            # A `TrainState` keeps its transformation out of the pytree.
            return dataclasses.replace(tree, tx=LaidOutTransformation(tx, self.layouts))  # type: ignore[type-var]
        return tree
