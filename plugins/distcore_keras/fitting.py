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

    def add(self, model: keras.Model, rows: ShardingSpec | None) -> None:
        """Take over a model, whenever it is compiled. `rows` is as `Training.rows` under its plan."""
        self._patches.restore(model)
        forget_steps(model)
        wrap = functools.partial(self._patches.wrap, model)
        wrap(patches.FIT, self._run)
        wrap(patches.EVALUATE, self._run)
        wrap(patches.PREDICT, lambda predict, x, *a, **k: predict(self._feeding.gathered(x), *a, **k))
        if not self._is_alone:
            wrap(patches.END_OF_PASS, self._end_pass)
        if rows is not None:
            wrap(patches.EXPORT, functools.partial(export, self._adapter, model))
        for kind, patch in patches.MAKE_FUNCTION.items():
            if rows is not None or not (self._is_alone or kind == "predict"):
                wrap(patch, functools.partial(self._make_function, model, kind, rows))

    def close(self) -> None:
        """Give the models their own methods back."""
        for model in self._patches.close():
            forget_steps(model)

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
            if rows is None:
                function = functools.partial(self._steps, model, rows, self._keras_step(model, name, make))
            else:
                step = self._adapter.compile(getattr(model, f"{kind}_step"), rows.mesh, model.run_eagerly)
                function = functools.partial(
                    self._predictions if kind == "predict" else self._steps, model, rows, step
                )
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
        self, model: keras.Model, rows: ShardingSpec | None, step: Step, batches: Iterator[Any]
    ) -> Logs:
        # `train_on_batch` and `test_on_batch` pass a generator, perhaps from a callback of a running `fit`.
        origin = Origin.UNKNOWN if inspect.isgenerator(batches) else self._feeding.origin
        logs = None
        for given in itertools.islice(batches, model.steps_per_execution):
            batch = self._feeding.global_batch(given, rows, origin)
            if rows is not None:
                _private.symbolic_build(model, batch)
                self._adapter.take_in(model, rows.mesh)
            logs = step(batch)
        if logs is None:
            raise StopIteration
        return self._noted(logs)

    def _predictions(self, _: keras.Model, rows: Any, step: Step, batches: Sequence[Any]) -> Any:
        results = [step(self._feeding.global_batch(batch, rows, Origin.UNKNOWN)) for batch in batches]
        return keras.tree.map_structure(lambda *parts: self._adapter.training.ops.concat(parts), *results)

    def _end_pass(self, results: Callable[[Logs], Logs], logs: Logs) -> Logs:
        self._feeding.end_pass()
        return self._noted(results(logs))

    def _noted(self, logs: Logs) -> Logs:
        """Remember that these numbers are the whole batch's, since callbacks get them as plain floats."""
        for value in () if self._is_alone else tensors_in(logs):
            if not self._adapter.training.ops.is_tensor(value) or len(value.shape) == 0:
                totals.note_read(np.asarray(value))
        return logs
