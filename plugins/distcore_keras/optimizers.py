"""Which parameter each variable of an optimizer belongs to, and the patches that keep them together."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import keras
import numpy as np

from distcore_keras import _private, patches
from distcore_keras._private import variables_of

_UNIFORM = (keras.initializers.Zeros, keras.initializers.Ones, keras.initializers.Constant)


def state_of(optimizer: Any) -> list[Any]:
    """Return an optimizer's variables, for which older ones have a method."""
    return list(optimizer.variables() if callable(optimizer.variables) else optimizer.variables)


def slots_of(optimizer: keras.Optimizer) -> Iterator[tuple[str, int, Any]]:
    """Yield each slot's name, the index of its parameter, and its variable.

    Optimizers keep them in lists in the order of the parameters, or by their paths.
    """
    parameters = variables_of(optimizer)
    own = {id(variable) for variable in optimizer.variables}
    for name, held in vars(optimizer).items():
        if isinstance(held, Mapping):
            held = [held.get(getattr(parameter, "path", None)) for parameter in parameters]
        if isinstance(held, list) and len(held) == len(parameters) and name != _private.ALL_VARIABLES:
            yield from ((name.strip("_"), i, slot) for i, slot in enumerate(held) if id(slot) in own)


def with_inner(optimizer: keras.Optimizer) -> list[keras.Optimizer]:
    """Return an optimizer and those that it wraps."""
    inner = [each for each in vars(optimizer).values() if isinstance(each, keras.Optimizer)]
    return [optimizer, *(deeper for each in inner for deeper in with_inner(each))]


def settings_of(holder: Any) -> dict[str, Any]:
    """Return the public floats and the scalar variables of an optimizer, its schedule and those it wraps."""
    settings: dict[str, Any] = {}
    for name, value in getattr(holder, "__dict__", {}).items():
        label = name.lstrip("_")
        is_scalar = isinstance(value, keras.Variable) and value.ndim == 0
        if isinstance(value, keras.Optimizer | keras.optimizers.schedules.LearningRateSchedule):
            settings |= {f"{label}.{inner}": each for inner, each in settings_of(value).items()}
        elif is_scalar or (isinstance(value, float) and label == name):
            settings[label] = value
    return settings


def owned_slots(optimizer: keras.Optimizer) -> Iterator[tuple[Any, Any]]:
    """Yield each slot of an optimizer, and of those that it wraps, with its parameter."""
    for each in with_inner(optimizer):
        parameters = variables_of(each)
        yield from ((slot, parameters[index]) for _, index, slot in slots_of(each))


@contextlib.contextmanager
def around_updates(
    scope: Callable[[Any, list[Any]], contextlib.AbstractContextManager[Any]],
) -> Iterator[None]:
    """Have every optimizer apply its gradients inside ``scope(optimizer, variables to update)``."""

    def apply(
        original: Callable[..., Any], optimizer: Any, grads: Any, trainable_variables: Any = None
    ) -> Any:
        given = None if trainable_variables is None else list(trainable_variables)
        with scope(optimizer, given or variables_of(optimizer)):
            return original(optimizer, grads, given)

    with patches.APPLY[0].wrapping(apply), patches.APPLY[1].wrapping(apply):
        yield


def creating_slots(
    is_sharded: Callable[[Any], bool], create: Callable[..., Any]
) -> contextlib.AbstractContextManager[None]:
    """Have the slot of a sharded parameter come from ``create(parameter, initial_value, add_variable)``.

    The last two are functions without arguments.
    """

    def add_slot(
        original: Any, optimizer: Any, reference_variable: Any, name: Any = None, initializer: Any = "zeros"
    ) -> Any:
        if not is_sharded(parameter := reference_variable):
            return original(optimizer, parameter, name, initializer)
        make, shape = keras.initializers.get(initializer), tuple(parameter.shape)
        dtype = keras.backend.standardize_dtype(parameter.dtype)
        path = getattr(parameter, "path", parameter.name).replace("/", "_").replace(":", "_")
        # One number stands for a uniform slot, so that only its shards ever take memory.
        uniform = isinstance(make, _UNIFORM) and not np.ndim(getattr(make, "value", 0))
        add = functools.partial(optimizer.add_variable, shape, dtype=dtype, name=f"{path}_{name or 'var'}")
        return create(parameter, lambda: np.broadcast_to(make(() if uniform else shape, dtype), shape), add)

    return patches.ADD_SLOT.wrapping(add_slot)
