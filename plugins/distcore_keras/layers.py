"""The variables of layers, and the layers that have yet to make theirs."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn

import keras

from distcore import ArgumentError
from distcore_keras import _private, patches
from distcore_keras._private import storage

_BUILD_FIRST = "Call the model once on a small batch before rt.distribute, or in the factory of rt.create."
_SEED_STRIDE = 1_000_003
"""Keras numbers related seeds consecutively, so processes keep further apart than that."""


def layers_among(parts: Iterable[Any]) -> list[keras.Layer]:
    """Return those parts of a model that are Keras layers."""
    return [part for part in parts if isinstance(part, keras.Layer)]


def variables_in(parts: Sequence[Any]) -> list[Any]:
    """Return the weights and the random states of layers and variables."""
    return [v for part in parts for v in (part.variables if isinstance(part, keras.Layer) else [part])]


def metric_variables_in(parts: Sequence[Any]) -> list[Any]:
    """Return the variables of the layers' metrics."""
    return [variable for layer in layers_among(parts) for variable in layer.metrics_variables]


def random_states(parts: Sequence[Any]) -> list[Any]:
    """Return the storage of the layers' variables other than their weights, each once."""
    layers = layers_among(parts)
    weights = {id(storage(weight)) for layer in layers for weight in layer.weights}
    stores = {id(store): store for store in map(storage, variables_in(layers)) if store is not None}
    return [store for key, store in stores.items() if key not in weights]


def vary_seed(state: Any, index: int) -> None:
    """Make a random state that processes have alike differ by their index, and so their dropout."""
    if index and (value := state.numpy()).dtype.kind in "iu":
        value.flat[0] = (int(value.flat[0]) + index * _SEED_STRIDE) % 2**31
        state.assign(value)


def forget_steps(model: Any) -> None:
    """If this is a Keras model, have it make the functions of `fit`, `evaluate` and `predict` again."""
    if isinstance(model, keras.Model):
        model.train_function = model.test_function = model.predict_function = None


def check_built(parts: Sequence[Any]) -> None:
    """Refuse a layer whose variables a plan could not see yet."""
    for layer in layers_among(parts):
        if not layer.built:
            raise ArgumentError(
                f"distribute: {layer.name!r} is not built, as this plan needs. {_BUILD_FIRST}"
            )


class UnbuiltLayers(patches.ObjectPatches):
    """Patches of the layers, at any depth, that make their variables after their model is distributed."""

    def follow(self, parts: Sequence[Any], around: Callable[..., Any]) -> None:
        """Have each such layer build itself through ``around(layer, build, ...)``."""
        for layer in self.forget(parts):
            if not layer.built or any(storage(variable) is None for variable in layer.variables):
                for patch in patches.BUILD:
                    self.wrap(layer, patch, functools.partial(around, layer))

    def refuse_weights(self, parts: Sequence[Any]) -> None:
        """Have each such layer raise an error if it makes a weight."""
        for layer in self.forget(parts):
            if not layer.built:
                self.wrap(layer, patches.ADD_WEIGHT, functools.partial(_refuse_weight, layer.name))

    def forget(self, parts: Sequence[Any]) -> list[keras.Layer]:
        """Undo both, and return the layers at any depth."""
        found = {id(each): each for root in layers_among(parts) for each in _private.layers_within(root)}
        for layer in found.values():
            self.restore(layer)
        return list(found.values())


def _refuse_weight(name: str, /, *args: Any, **kwargs: Any) -> NoReturn:
    raise ArgumentError(f"The layer {name!r} makes a weight after its model was sharded. {_BUILD_FIRST}")
