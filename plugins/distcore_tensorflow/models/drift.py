"""Noticing that ranks have changed their copies of a variable, or its optimizer's settings, differently."""

import collections
import contextlib
import functools
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
import tensorflow as tf

from distcore import DriftError
from distcore.backend import Network, Replica, find_drift, is_comparison_due, project, summarize_replicas
from distcore_keras import storage
from distcore_keras.optimizers import around_updates, settings_of
from distcore_tensorflow import _private, patches
from distcore_tensorflow.models.sharded_parameter import is_sharded, observing_writes
from distcore_tensorflow.rows.tags import plain

_Stores: TypeAlias = weakref.WeakValueDictionary[int, tf.Variable]
_RECENT_STEPS = 4
"""Enough for models that are trained in turns."""


class Drift:
    """One runtime's comparisons. A step is whatever takes a gradient, which all ranks do together."""

    def __init__(self, network: Network, is_replica: Callable[[Any], bool]) -> None:
        self._peers, self._last_steps, self._is_replica = network.world(), network.last_steps, is_replica
        self._trained: weakref.WeakKeyDictionary[tf.Graph, _Stores] = weakref.WeakKeyDictionary()
        self._written: weakref.WeakKeyDictionary[tf.Graph, _Stores] = weakref.WeakKeyDictionary()
        self._steps = self._writes = 0
        """The steps of all models, and the writes to their weights since the latest, other than its own."""
        self._recent_writes = collections.deque([0], maxlen=_RECENT_STEPS)
        self._kept: list[tf.Variable] = []
        """Variables of the latest model, which can then be compared although the program has dropped it."""
        self.tell: Callable[[], None] | None = None
        """Is called for each step; see `reporting`."""
        self._stepping: weakref.WeakSet[tf.Graph] = weakref.WeakSet()

    def reporting(self, tell: Callable[[], None]) -> contextlib.AbstractContextManager[None]:
        """Return the scope in which a function is called for each step, also in a job of one process."""

        def run(original: Callable[..., Any], function: Any, /, *args: Any, **kwargs: Any) -> Any:
            if function.graph in self._stepping:
                self._report()
            return original(function, *args, **kwargs)

        self.tell = tell
        return patches.CALLING_A_TRACE.wrapping(run)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Return the scope in which steps and writes are counted, and variables remember their optimizers."""

        def run(original: Callable[..., Any], function: Any, /, *args: Any, **kwargs: Any) -> Any:
            if trained := self._trained.get(function.graph):
                self._count(trained.values())
            elif written := self._written.get(function.graph):
                for store in list(written.values()):
                    self._note_write(store)
            return original(function, *args, **kwargs)

        def write(original: Callable[..., Any], variable: tf.Variable, /, *args: Any, **kwargs: Any) -> Any:
            if self._is_replica(variable):
                self._note_write(variable)
            return original(variable, *args, **kwargs)

        def update(optimizer: Any, variables: list[Any]) -> contextlib.AbstractContextManager[None]:
            for store in self._distributed(variables):
                store.distcore_optimizer = weakref.ref(optimizer)
            return contextlib.nullcontext()

        with contextlib.ExitStack() as stack:
            for patch in patches.WRITING_A_VARIABLE:
                stack.enter_context(patch.wrapping(write))
            stack.enter_context(patches.CALLING_A_TRACE.wrapping(run))
            stack.enter_context(around_updates(update))
            stack.enter_context(observing_writes(self._note_write))
            stack.callback(self._kept.clear)
            yield

    def note_step(self, sources: Sequence[Any]) -> None:
        """Note a gradient, of eager code or of each call of the functions being traced."""
        self._report()
        self._count(self._distributed(sources))

    def compare(self, occasion: str, variables: Sequence[Any], optimizers: Sequence[Any] = ()) -> None:
        """Raise `DriftError` on all ranks if they differ in variables, or in their optimizers' settings."""
        stores = list(self._distributed(variables))
        replicas = [*_settings(stores, optimizers), *_copies("", stores), *_writes("", stores)]
        for store in stores:
            vars(store).pop("distcore_writes", None)
        with plain(), _private.stop_recording():
            summaries = summarize_replicas(self._peers.ops, replicas)
        said = self._peers.poll(f"comparing replicas {occasion}", summaries)
        if problem := find_drift(dict(enumerate(said)), occasion):
            self._last_steps.forget()
            raise DriftError(problem)

    def _report(self) -> None:
        if not tf.executing_eagerly():
            self._stepping.update(_private.graphs_being_traced())
        elif self.tell is not None:
            self.tell()

    def _count(self, stores: Iterator[Any]) -> None:
        """Count a step. Models that are trained in turns each have their own schedule of comparisons."""
        if not tf.executing_eagerly():
            _note_in_traces(self._trained, stores)
        elif self._peers.can_compare and (first := next(stores, None)) is not None:
            self._recent_writes.append(self._writes if self._steps else 0)
            self._steps, self._writes = self._steps + 1, 0
            count = first.distcore_steps = getattr(first, "distcore_steps", 0) + 1
            if is_comparison_due(count):
                self.compare("in a step", trained := [first, *stores])
                read = functools.partial(self._last_replicas, self._steps, list(map(weakref.ref, trained)))
                self._last_steps.note(id(first), read)
                sizes = {i: store.shape.num_elements() or 0 for i, store in enumerate(trained)}
                self._kept[:] = [trained[i] for i in self._last_steps.to_keep(sizes)]

    def _note_write(self, store: tf.Variable, value: np.ndarray | None = None) -> None:
        if not store.trainable:
            return
        if not tf.executing_eagerly():
            _note_in_traces(self._written, [store])
            return
        self._writes += 1
        if is_sharded(store) and not store.layouts.tiling.spec.is_replicated:
            written = np.array([1, *((0, 0) if value is None else project(value))])
            store.distcore_writes = getattr(store, "distcore_writes", 0) + written

    def _last_replicas(self, model: int, trained: Sequence[weakref.ref[tf.Variable]]) -> list[Replica]:
        """One rank may change its copies after training, as by restoring the best, but never its shards."""
        stores = [reference() for reference in trained]
        if not tf.executing_eagerly() or not all(
            s is None or self._is_replica(s) or is_sharded(s) for s in stores
        ):
            return []
        step, is_usual = f"{model} {self._steps}", self._writes <= max(self._recent_writes)
        return [*_writes(step, stores), *(_copies(f"{step} {self._writes}", stores) if is_usual else ())]

    def _distributed(self, values: Sequence[Any]) -> Iterator[Any]:
        return (storage(value) for value in values if self._is_replica(value) or is_sharded(value))


def _note_in_traces(table: weakref.WeakKeyDictionary[tf.Graph, _Stores], stores: Iterable[Any]) -> None:
    found = {id(store): store for store in stores}
    for graph in _private.graphs_being_traced():
        table.setdefault(graph, weakref.WeakValueDictionary()).update(found)


# Keras may number layers differently on each rank, so the keys below are made of positions.


def _settings(stores: Sequence[Any], optimizers: Sequence[Any]) -> Iterator[Replica]:
    held = {f"optimizer {i}": optimizer for i, optimizer in enumerate(optimizers)}
    for i, store in enumerate(stores):
        optimizer = getattr(store, "distcore_optimizer", lambda: None)()
        if optimizer is not None and all(optimizer is not each for each in held.values()):
            held[f"optimizer of {i}"] = optimizer
    for key, optimizer in held.items():
        for name, value in settings_of(optimizer).items():
            yield _replica(f"{key} {name}", f"The optimizer's {name}", storage(value))


def _copies(prefix: str, stores: Sequence[Any]) -> Iterator[Replica]:
    for i, store in enumerate(stores):
        if store is not None and (store.dtype.is_numeric or store.dtype.is_bool):
            yield _replica(f"{prefix} variable {i}", f"The variable {store.name!r}", store)


def _writes(prefix: str, stores: Sequence[Any]) -> Iterator[Replica]:
    """A shard that only one rank holds has no copy, so ranks compare what they have written to theirs."""
    for i, store in enumerate(stores):
        if is_sharded(store):
            written, name = getattr(store, "distcore_writes", np.zeros(3)), f"the sharded {store.name!r}"
            yield Replica(f"{prefix} writes {i}", f"The number of writes to {name}", written[:1])
            yield Replica(f"{prefix} written {i}", f"The value that was written to {name}", written[1:])


def _replica(key: str, label: str, value: Any) -> Replica:
    if isinstance(value, float):
        return Replica(key, label, np.array(value))
    with plain(), _private.stop_recording():
        if is_sharded(value):
            part, own = value.first_shard()
            return Replica(f"{key} {part}", label, own)
        return Replica(key, label, tf.raw_ops.ReadVariableOp(resource=value.handle, dtype=value.dtype))
