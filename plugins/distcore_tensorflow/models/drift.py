"""Noticing that ranks have changed their copies of a variable, or its optimizer's settings, differently."""

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from distcore import DriftError
from distcore.allreduce import Peers
from distcore_keras import storage
from distcore_keras.optimizers import around_updates, settings_of
from distcore_tensorflow import _private, patches
from distcore_tensorflow.models.sharded_parameter import is_sharded
from distcore_tensorflow.rows.constants import summarize
from distcore_tensorflow.rows.tags import plain

_COMPARED_EVERY = 256
_TOLERANCE = 1e-4
"""Some updates on a GPU add in another order on each rank."""


class Drift:
    """One runtime's comparisons. A step is whatever takes a gradient, which all ranks do together."""

    def __init__(self, peers: Peers, is_replica: Callable[[Any], bool]) -> None:
        self._peers, self._is_replica = peers, is_replica
        self._trained: weakref.WeakKeyDictionary[tf.Graph, weakref.WeakValueDictionary[int, tf.Variable]]
        self._trained = weakref.WeakKeyDictionary()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Return the scope in which traced steps are counted, and variables remember their optimizers."""

        def run(original: Callable[..., Any], function: Any, /, *args: Any, **kwargs: Any) -> Any:
            if trained := self._trained.get(function.graph):
                self._count(trained.values())
            return original(function, *args, **kwargs)

        def update(optimizer: Any, variables: list[Any]) -> contextlib.AbstractContextManager[None]:
            for store in self._distributed(variables):
                store.distcore_optimizer = weakref.ref(optimizer)
            return contextlib.nullcontext()

        with patches.CALLING_A_TRACE.wrapping(run), around_updates(update):
            yield

    def note_step(self, sources: Sequence[Any]) -> None:
        """Note a gradient, of eager code or of each call of the functions being traced."""
        self._count(self._distributed(sources))

    def compare(self, occasion: str, variables: Sequence[Any], optimizers: Sequence[Any] = ()) -> None:
        """Raise `DriftError` on all ranks if they differ in variables, or in their optimizers' settings."""
        # Keras may number layers differently on each rank, so the keys are made of positions.
        held = [(f"optimizer {i}", optimizer) for i, optimizer in enumerate(optimizers)]
        values = {}
        for i, store in enumerate(self._distributed(variables)):
            values[f"variable {i}"] = f"The variable {store.name!r}", store
            optimizer = getattr(store, "distcore_optimizer", lambda: None)()
            if optimizer is not None and all(optimizer is not each for _, each in held):
                held.append((f"optimizer of {i}", optimizer))
        settings = {
            f"{key} {name}": (f"The optimizer's {name}", storage(value))
            for key, optimizer in held
            for name, value in settings_of(optimizer).items()
        }
        labels, summaries = {}, {}
        with plain(), _private.stop_recording():
            for key, (label, value) in (settings | values).items():
                part, own = (
                    value.first_shard() if is_sharded(value) else ((), getattr(value, "handle", value))
                )
                for use in summarize(own, "", None):
                    labels[key], summaries[f"{key}:{part}"] = label, (use.projection, use.norm)
        first: dict[str, tuple[int, float]] = {}
        for rank, theirs in enumerate(self._peers.poll(f"comparing replicas {occasion}", summaries)):
            for key, (projection, norm) in theirs.items():
                other, expected = first.setdefault(key, (rank, projection))
                if abs(projection - expected) > _TOLERANCE * norm:
                    raise DriftError(
                        f"{labels.get(key.partition(':')[0], 'A setting')} differs between rank {other} and "
                        f"rank {rank} {occasion}. Whatever changes a model or its optimizer, such as a "
                        "callback that sets the learning rate or restores weights, has to do the same on "
                        "every rank."
                    )

    def _count(self, stores: Iterator[Any]) -> None:
        """Compare in steps 1, 2, 4 and so on. Models that are trained in turns each have their count."""
        if not tf.executing_eagerly():
            found = {id(store): store for store in stores}
            for graph in _private.graphs_being_traced():
                self._trained.setdefault(graph, weakref.WeakValueDictionary()).update(found)
        elif self._peers.can_compare and (first := next(stores, None)) is not None:
            count = first.distcore_steps = getattr(first, "distcore_steps", 0) + 1
            if count % _COMPARED_EVERY == 0 or count.bit_count() == 1:
                self.compare("in a step", [first, *stores])

    def _distributed(self, values: Sequence[Any]) -> Iterator[Any]:
        return (storage(value) for value in values if self._is_replica(value) or is_sharded(value))
