"""Keras's layers, metrics, optimizers and seed generators in checkpoints."""

import itertools
import re
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import keras
from keras import layers

from distcore import ArgumentError
from distcore.backend.checkpoints import Cell, Dims, Node, Opaque, Parts, window
from distcore_keras import _private
from distcore_keras.optimizer_state import KerasOptimizer
from distcore_keras.parameters import Route, Structure

SeedGenerator = keras.random.SeedGenerator
_CONVOLUTIONS = (layers.Conv1D, layers.Conv2D, layers.Conv3D)
_TRANSPOSED = (layers.Conv1DTranspose, layers.Conv2DTranspose, layers.Conv3DTranspose)
_DEPTHWISE = (layers.DepthwiseConv1D, layers.DepthwiseConv2D)


def open_state(node: Any, cell: Callable[[Any], Cell]) -> Node | None:
    """Open an optimizer, a seed generator or a metric. `cell` opens a variable."""
    if isinstance(node, keras.Optimizer):
        return KerasOptimizer(node, cell)
    if isinstance(node, SeedGenerator):
        return Parts({"": as_seed(cell(node.state))}, lambda _: node)
    if isinstance(node, keras.Metric):
        return Parts({str(i): cell(each) for i, each in enumerate(node.variables)}, lambda _: node)
    return None


def as_seed(cell: Cell) -> Cell:
    """Mark a variable as random state, of which each rank has its own."""
    return attrs.evolve(cell, random=True, local=True)


def model_cells(
    model: Any, structure: Structure, states: Sequence[Any], cell: Callable[[Any], Cell]
) -> dict[str, Cell]:
    """Return a model's weights by path. Those of the variables in `states` that are no weights are seeds."""
    if isinstance(model, keras.Layer) and not model.built and not model.variables:
        raise ArgumentError(f"{model.name!r} is not built. Call it once on a small batch first")
    # A new optimizer is built in this order, which `apply` assumes when it is given only gradients.
    order = {id(variable): index for index, variable in enumerate(getattr(model, "variables", ()))}
    cells = {}
    for route in sorted(structure.routes(model), key=lambda route: order.get(id(route[-1].node), -1)):
        (_, layer), (path, variable) = route[-2:]
        name = path.rpartition(".")[2]
        cells[path] = attrs.evolve(
            cell(variable),
            dims=_dims(layer, name, len(variable.shape or ())),
            flipped=name == "kernel" and isinstance(layer, _TRANSPOSED),
            position=_position(route, structure),
        )
    known = {each.identity for each in cells.values()}
    seeds = {each.identity: as_seed(each) for each in map(cell, states) if each.identity not in known}
    return cells | {f"seed_generator_state.{number}": each for number, each in enumerate(seeds.values())}


def refresh(modules: Sequence[Any]) -> bool:
    """Have each `Normalization` use its loaded statistics, and say if there was one. It keeps copies."""
    stale = [layer for layer in modules if isinstance(layer, layers.Normalization)]
    for layer in stale:
        layer.finalize_state()
    return bool(stale)


def _position(owners: Route, structure: Structure) -> str | None:
    """Keras numbers unnamed layers and weights through the whole process, so they go by their order."""
    parts = []
    for (above, parent), (path, node) in itertools.pairwise(owners):
        part = path[len(above) :].lstrip(".")
        if isinstance(parent, keras.Layer) and part == getattr(node, "name", None) and _is_unnamed(node):
            own, inner = _private.contents_of(parent)
            siblings = own if isinstance(node, structure.variables) else inner
            siblings = [each for each in siblings if not isinstance(each, layers.InputLayer)]
            if vars(parent).get(part) is not node:
                part = next((str(i) for i, each in enumerate(siblings) if each is node), part)
        parts.append(part)
    position = ".".join(parts)
    return None if position == owners[-1][0] else position


def _is_unnamed(node: Any) -> bool:
    return re.sub(r"_\d+$", "", node.name).replace("_", "") == type(node).__name__.lower().replace("_", "")


def _dims(layer: Any, name: str, ndim: int) -> Dims | None:
    if isinstance(layer, layers.EinsumDense):
        return _einsum_dims(layer.equation, name, ndim)
    if name == "embeddings" and isinstance(layer, layers.Embedding):
        return "in", "out"
    for kinds, features in (
        ((layers.Dense, *_CONVOLUTIONS), ("in", "out")),
        (_TRANSPOSED, ("out", "in")),
        (_DEPTHWISE, ("out", "out")),
    ):
        if name == "kernel" and isinstance(layer, kinds):
            return *window(ndim - 2), *features
    return None


def _einsum_dims(equation: str, name: str, ndim: int) -> Dims | None:
    """Only an equation that is a dense layer over several dimensions has a match elsewhere."""
    inputs, kernel, result = re.split(",|->", equation.replace("...", ""))
    summed = sum(letter not in result for letter in kernel)
    if any(letter not in result or letter in inputs for letter in kernel[summed:]):
        return None
    dims = ("in",) * summed * (name == "kernel") + ("out",) * (len(kernel) - summed)
    return dims if name in ("kernel", "bias") and len(dims) == ndim else None


def _global_seed() -> list[int] | None:
    generator = _private.global_seed_generator()
    return None if generator is None else generator.state.numpy().tolist()


def _set_global_seed(state: list[int] | None) -> None:
    if state is not None:
        _private.global_seed_generator(create=True).state.assign(state)


GLOBAL_SEED = Opaque(_global_seed, _set_global_seed, random=True, local=True)
"""The state of Keras's unseeded random functions."""
