"""Keras's `fit` and `evaluate` under data parallelism: its own steps, on batches that look whole."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import keras

from distcore_tensorflow import _private
from distcore_tensorflow.models.feeding import Feeding
from distcore_tensorflow.models.structure import forget_steps
from distcore_tensorflow.models.wrapping import Patches

Logs = dict[str, Any]


class Takeover:
    """Holds the Keras models whose step functions have been replaced."""

    def __init__(self) -> None:
        self._patches = Patches()

    def remove(self, model: keras.Model) -> None:
        """Give a model its own functions back."""
        self._patches.restore(model)
        forget_steps(model)

    def close(self) -> None:
        """Give all models their own functions back."""
        for model in self._patches.owners():
            self.remove(model)


class Fitting(Takeover):
    """Makes Keras models take their steps together."""

    def __init__(self, feeding: Feeding) -> None:
        super().__init__()
        self._feeding = feeding

    def add(self, model: keras.Model) -> None:
        """Take over a model's train and test functions, whenever it is compiled."""
        if model not in self._patches:
            for kind in ("train", "test"):
                self._patches.wrap(model, f"make_{kind}_function", functools.partial(self._make, model, kind))
            self._patches.wrap(model, _private.END_OF_PASS_METHOD, self._finish)
        forget_steps(model)

    def _make(self, model: keras.Model, kind: str, make: Callable[..., Any], force: bool = False) -> Any:
        name = f"{kind}_function"
        if force or getattr(model, name) is None:
            self._feeding.replicas.take_in(model)
            # XLA cannot compile the collectives in a step.
            jit_compile, model.jit_compile = model.jit_compile, False
            try:
                make(force=True)
            finally:
                model.jit_compile = jit_compile
            setattr(model, name, self._together(model, getattr(model, name)))
        return getattr(model, name)

    def _together(self, model: keras.Model, step: Callable[[Iterator[Any]], Logs]) -> Callable[..., Logs]:
        def steps(iterator: Iterator[Any]) -> Logs:
            logs = None
            for batch in itertools.islice(iterator, model.steps_per_execution):
                logs = step(iter([self._feeding.sharing.looking_whole(batch)]))
            if logs is None:
                raise StopIteration
            return logs

        return steps

    def _finish(self, results: Callable[[Logs], Logs], logs: Logs) -> Logs:
        self._feeding.sharing.end_pass()
        return results(logs)
