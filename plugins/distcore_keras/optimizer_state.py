"""A Keras optimizer's state as checkpoints see it."""

import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import attrs
import keras

from distcore.backend.checkpoints import Cell, Moment, Opaque, OptimizerState, Past, Slot
from distcore_keras import _private
from distcore_keras.optimizers import slots_of, with_inner

_ADAM: dict[str, Moment] = {"momentums": "first", "velocities": "second", "velocity_hats": "max_second"}
_SCHEDULE = keras.optimizers.schedules.LearningRateSchedule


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
            rate = rate(keras.ops.convert_to_tensor(max(calls - 1, 0), "int64"))
        elif not isinstance(rate, keras.Variable):
            rate = rate()
        return -float(rate.numpy() if hasattr(rate, "numpy") else rate)
