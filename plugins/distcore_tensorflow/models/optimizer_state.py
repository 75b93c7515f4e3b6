"""A Keras optimizer's state: which parameter each variable belongs to, and how checkpoints see it."""

import re
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

import attrs
import keras
import tensorflow as tf

from distcore.backend.checkpoints import Cell, Moment, Opaque, OptimizerState, Past, Slot
from distcore_tensorflow import _private

_ADAM: dict[str, Moment] = {"momentums": "first", "velocities": "second", "velocity_hats": "max_second"}
_SCHEDULE = keras.optimizers.schedules.LearningRateSchedule


def state_of(optimizer: Any) -> list[Any]:
    """Return an optimizer's variables, for which older ones have a method."""
    return list(optimizer.variables() if callable(optimizer.variables) else optimizer.variables)


def slots_of(optimizer: keras.Optimizer) -> Iterator[tuple[str, int, Any]]:
    """Yield each slot's name, the index of its parameter, and its variable.

    Optimizers keep them in lists in the order of the parameters, or by their paths.
    """
    parameters = _private.variables_of(optimizer)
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


def owned_slots(optimizer: keras.Optimizer) -> Iterator[tuple[Any, Any]]:
    """Yield each slot of an optimizer, and of those that it wraps, with its parameter."""
    for each in with_inner(optimizer):
        parameters = _private.variables_of(each)
        yield from ((slot, parameters[index]) for _, index, slot in slots_of(each))


@attrs.frozen
class Identity:
    """Tells variables apart, which themselves compare elementwise."""

    storage: int
    variable: Any = attrs.field(eq=False)


class KerasOptimizer(OptimizerState):
    def __init__(self, optimizer: keras.Optimizer, cell: Callable[[Any], Cell]) -> None:
        self._outer = optimizer
        self._optimizer = getattr(optimizer, "inner_optimizer", optimizer)
        self._cell = cell
        self.kind = type(self._optimizer).__name__
        self.lazy = not optimizer.built

    def parameters(self) -> Sequence[Hashable]:
        return [self._cell(variable).identity for variable in _private.variables_of(self._optimizer)]

    def backup(self) -> Callable[[], Any]:
        unbuilt = [] if self._outer.built else list(map(_private.unbuilt_state, with_inner(self._outer)))
        return lambda: [restore() for restore in unbuilt]

    def prepare(self, past: Past) -> None:
        variables = [each.variable for each in past.trained if isinstance(each, Identity)]
        trainable = [variable for variable in variables if variable.trainable]
        if trainable and not self._outer.built:
            self._outer.build(trainable)

    def slots(self) -> Sequence[Slot]:
        has_schedule = isinstance(_private.rate_of(self._optimizer), _SCHEDULE)
        counter = Slot("iterations", self._cell(self._counter), moment="steps", schedules=has_schedule)
        is_adam = isinstance(self._optimizer, keras.optimizers.Adam)
        is_sgd = isinstance(self._optimizer, keras.optimizers.SGD)
        return [counter] + [
            Slot(name, self._cell(variable), index, "momentum", self._scale)
            if is_sgd and name == "momentums"
            else Slot(name, self._cell(variable), index, _ADAM.get(name) if is_adam else None)
            for name, index, variable in slots_of(self._optimizer)
        ]

    def others(self) -> Mapping[str, Cell | Opaque]:
        taken = {id(self._counter), *(id(variable) for _, _, variable in slots_of(self._optimizer))}
        found: dict[str, Cell | Opaque] = {}
        for prefix, owner in {"": self._optimizer, "outer.": self._outer}.items():
            for variable in owner.variables:
                if id(variable) not in taken:
                    taken.add(id(variable))
                    # Keras numbers unnamed variables through the whole process.
                    name = re.sub(r"^variable(_\d+)?$", f"variable_{len(found)}", variable.name)
                    found[prefix + name] = attrs.evolve(self._cell(variable), local=True)
        return found

    def finish(self) -> Any:
        return self._outer

    @property
    def _counter(self) -> Any:
        return _private.counter_of(self._optimizer)

    def _scale(self, steps: int | None) -> float:
        """Keras's SGD keeps the momentum times minus the learning rate of the latest step."""
        rate = _private.rate_of(self._optimizer)
        if isinstance(rate, _SCHEDULE):
            calls = int(self._counter.numpy()) if steps is None else steps
            rate = rate(tf.constant(max(calls - 1, 0), tf.int64))
        elif not isinstance(rate, keras.Variable):
            rate = rate()
        return -float(rate.numpy() if hasattr(rate, "numpy") else rate)
