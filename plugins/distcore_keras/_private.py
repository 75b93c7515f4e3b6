"""Every use of Keras's private API, other than the targets in `patches`."""

from collections.abc import Callable
from typing import Any

import keras
from keras.src.backend.common import global_state
from keras.src.saving import keras_saveable, saving_lib
from keras.src.trainers.data_adapters import data_adapter
from keras.src.utils import naming

ALL_VARIABLES = "_variables"
"""The attribute in which an optimizer lists its own variables."""
FIRST_EPOCH = "_initial_epoch"
"""The attribute of a model by which a callback has `fit` begin at a later epoch."""

DataAdapter: Any = data_adapter.DataAdapter
Saveable: Any = keras_saveable.KerasSaveable
"""What has a group of its own in a weight file."""
saved_attributes = saving_lib._walk_saveable
"""Yields the names and values of the attributes in which Keras looks for more to save, in its order."""
snake_case = naming.to_snake_case


def storage(value: Any) -> Any:
    """Return the framework's variable behind a Keras variable, and anything else as it is.

    That is None while Keras puts off creating it.
    """
    return value._value if isinstance(value, keras.Variable) else value


def set_storage(variable: keras.Variable, backing: Any) -> None:
    """Put another variable of the framework behind a Keras variable."""
    variable._value = backing


def layers_within(layer: keras.Layer) -> list[keras.Layer]:
    """Return a layer and all those below it."""
    return layer._flatten_layers()


def contents_of(layer: keras.Layer) -> tuple[list[Any], list[Any]]:
    """Return a layer's own weights, and the layers directly below it."""
    inner = layer.layers if hasattr(layer, "_functional") else layer._flatten_layers(False, False)
    return [*layer._trainable_variables, *layer._non_trainable_variables], list(inner)


def symbolic_build(model: keras.Model, batch: Any) -> None:
    """Have a compiled model make the variables of its metrics and its optimizer."""
    model._symbolic_build(data_batch=batch)


def reduction_dims(normalization: keras.layers.BatchNormalization) -> list[int]:
    """Return the dimensions over which a batch normalization takes its statistics."""
    return list(normalization._reduction_axes)


def saves_after(callback: Any, batch: int) -> bool:
    """Whether a callback that saves every few batches would save now. This changes its count of batches."""
    return bool(callback._should_save_on_batch(batch))


def global_seed_generator(create: bool = False) -> Any:
    """Return the generator of Keras's unseeded random functions. It is None until they are first called."""
    name = "global_seed_generator"
    if create and global_state.get_global_attribute(name) is None:
        global_state.set_global_attribute(name, keras.random.SeedGenerator(0))
    return global_state.get_global_attribute(name)


def variables_of(optimizer: keras.Optimizer) -> list[Any]:
    """Return the variables that a built optimizer updates, in the order of its lists of slots."""
    return list(optimizer._trainable_variables)


def rate_of(optimizer: keras.Optimizer) -> Any:
    """Return an optimizer's learning rate as it holds it: a variable, a schedule or a function."""
    return optimizer._learning_rate


def counter_of(optimizer: keras.Optimizer) -> Any:
    """Return the variable that counts an optimizer's calls."""
    return optimizer._iterations


def unbuilt_state(optimizer: keras.Optimizer) -> Callable[[], None]:
    """Return a function that takes an optimizer back to before it was built."""
    tracker, names = optimizer._tracker, dict(vars(optimizer))
    stores = {name: list(store) for name, (_, store) in tracker.config.items()}
    held = [(x, list(x.items())) for x in names.values() if isinstance(x, dict)]

    def restore() -> None:
        if not optimizer.built:
            return
        tracker.unlock()
        for name, (_, store) in tracker.config.items():
            for variable in list(store)[len(stores[name]) :]:
                tracker.untrack(variable)
        for name in vars(optimizer).keys() - names.keys():
            delattr(optimizer, name)
        vars(optimizer).update(names)
        for mapping, items in held:
            for key in mapping.keys() - dict(items).keys():
                del mapping[key]

    return restore


def without_known_length(enumerate_epoch: Any, epochs: Any) -> Any:
    """Begin an epoch of an `EpochIterator`, forgetting how long it has found the ones before to be."""
    epochs._num_batches = epochs.data_adapter.num_batches
    return enumerate_epoch(epochs)
