"""Taking over a model's `fit`, `evaluate` and `predict`, so that its own steps run on the global batch."""

import functools
import inspect
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import numpy as np

from distcore.backend import require_owner_thread
from distcore.sharding import ShardingSpec
from distcore.tensors import totals
from distcore_keras import _private, patches
from distcore_keras.adapter import Adapter
from distcore_keras.feeding import Feeding, Origin, tensors_in
from distcore_keras.files import export, with_one_writer
from distcore_keras.layers import forget_steps

Logs = dict[str, Any]
Step = Callable[[Any], Any]


class Fitting:
    """One runtime's Keras models."""

    def __init__(self, adapter: Adapter) -> None:
        self._adapter = adapter
        self._is_alone = adapter.peers.size == 1
        self._feeding = Feeding(adapter)
        self._patches = patches.ObjectPatches()
        self._begins_epoch = False
        """Whether the next training step is the first of an epoch, which callbacks may have preceded."""

    def add(self, model: keras.Model, rows: ShardingSpec | None) -> None:
        """Take over a model, whenever it is compiled. `rows` is as `Training.rows` under its plan."""
        self._patches.restore(model)
        forget_steps(model)
        wrap = functools.partial(self._patches.wrap, model)
        wrap(patches.FIT, self._run if self._is_alone else functools.partial(self._fit, model))
        wrap(patches.EVALUATE, self._run)
        wrap(patches.PREDICT, lambda predict, x, *a, **k: predict(self._feeding.gathered(x), *a, **k))
        wrap(patches.END_OF_PASS, self._end_pass)
        if rows is not None:
            wrap(patches.EXPORT, functools.partial(export, self._adapter, model))
        for kind, patch in patches.MAKE_FUNCTION.items():
            if rows is not None or kind != "predict":
                wrap(patch, functools.partial(self._make_function, model, kind, rows))

    def close(self) -> None:
        """Give the models their own methods back."""
        for model in self._patches.close():
            forget_steps(model)

    def _fit(self, model: keras.Model, fit: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._begins_epoch = True
        history = self._run(fit, *args, **kwargs)
        self._adapter.compare_replicas(model, "at the end of fit")
        return history

    def _run(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        require_owner_thread("Keras's fit or evaluate")
        call = inspect.signature(method).bind(*args, **kwargs)
        given = call.arguments
        if not self._is_alone and not isinstance(given.get("callbacks"), keras.callbacks.CallbackList):
            given["callbacks"] = with_one_writer(self._adapter, given.get("callbacks"))
        with self._feeding.reading(given):
            return method(*call.args, **call.kwargs)

    def _make_function(
        self, model: keras.Model, kind: str, rows: ShardingSpec | None, make: Any, force: bool = False
    ) -> Any:
        name = f"{kind}_function"
        if force or getattr(model, name) is None:
            steps: Any = self._predictions if kind == "predict" else functools.partial(self._steps, kind)
            if rows is None and self._is_alone:
                make(force=True)
                function = functools.partial(_own_steps, model, getattr(model, name))
            elif rows is None:
                function = functools.partial(steps, model, rows, self._keras_step(model, name, make))
            else:
                step = self._adapter.compile(getattr(model, f"{kind}_step"), rows.mesh, model.run_eagerly)
                function = functools.partial(steps, model, rows, step)
            setattr(model, name, function)
        return getattr(model, name)

    def _keras_step(self, model: keras.Model, name: str, make: Callable[..., Any]) -> Step:
        """Return Keras's own step function, but without XLA, which cannot compile its collectives."""
        self._adapter.take_in(model, None)
        jit_compile, model.jit_compile = model.jit_compile, False
        try:
            make(force=True)
        finally:
            model.jit_compile = jit_compile
        function = getattr(model, name)
        return lambda batch: function(iter([batch]))

    def _steps(
        self, kind: str, model: keras.Model, rows: ShardingSpec | None, step: Step, batches: Iterator[Any]
    ) -> Logs:
        # `train_on_batch` and `test_on_batch` pass a generator, perhaps from a callback of a running `fit`.
        origin = Origin.UNKNOWN if inspect.isgenerator(batches) else self._feeding.origin
        logs = None
        for given in itertools.islice(batches, model.steps_per_execution):
            batch = self._feeding.global_batch(given, rows, origin)
            if rows is not None:
                _private.symbolic_build(model, batch)
                self._adapter.take_in(model, rows.mesh)
            if self._begins_epoch and kind == "train":
                self._begins_epoch = False
                self._adapter.compare_replicas(model, "at the start of an epoch")
            logs = step(batch)
        if logs is None:
            raise StopIteration
        return self._noted(logs)

    def _predictions(self, _: keras.Model, rows: Any, step: Step, batches: Sequence[Any]) -> Any:
        results = [step(self._feeding.global_batch(batch, rows, Origin.UNKNOWN)) for batch in batches]
        return keras.tree.map_structure(lambda *parts: self._adapter.training.ops.concat(parts), *results)

    def _end_pass(self, results: Callable[[Logs], Logs], logs: Logs) -> Logs:
        if not self._is_alone:
            self._feeding.end_pass()
        self._begins_epoch = True
        # A pass that resumes after its last batch has no step, so its metrics have no values.
        return self._noted(results(logs)) if logs else logs

    def _noted(self, logs: Logs) -> Logs:
        """Remember that these numbers are the whole batch's, since callbacks get them as plain floats."""
        for value in () if self._is_alone else tensors_in(logs):
            if not self._adapter.training.ops.is_tensor(value) or len(value.shape) == 0:
                totals.note_read(np.asarray(value))
        return logs


def _own_steps(model: keras.Model, function: Callable[[Any], Logs], batches: Iterator[Any]) -> Logs:
    """Run Keras's own step function, which notices the end only of a dataset, and not of a feed."""
    if not inspect.isgenerator(batches):
        return function(batches)
    if not (group := list(itertools.islice(batches, model.steps_per_execution))):
        raise StopIteration
    return function(iter(group))
