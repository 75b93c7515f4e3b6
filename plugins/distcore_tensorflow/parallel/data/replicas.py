"""Which variables are distributed, and making them equal on all ranks."""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from distcore import ArgumentError
from distcore.allreduce import Reduction
from distcore.backend import Network
from distcore_keras import Layer, storage
from distcore_keras.layers import UnbuiltLayers, layers_among, random_states, variables_in, vary_seed
from distcore_tensorflow.models.drift import Drift
from distcore_tensorflow.models.structure import parts_of
from distcore_tensorflow.rows.tags import plain
from distcore_tensorflow.tensors import VARIABLES, creating_now
from distcore_tensorflow.transport.comparing import copy_from_first, is_same_everywhere


class Replicas:
    """The variables of one runtime's distributed models, each with the reduction of its gradient."""

    def __init__(self, network: Network) -> None:
        self._peers = network.world()
        # By identity, because variables compare elementwise. An entry goes when its variable does.
        self._reductions: dict[int, tuple[weakref.ref[Any], Reduction]] = {}
        self._modules: weakref.WeakSet[tf.Module] = weakref.WeakSet()
        self._layers: weakref.WeakKeyDictionary[Layer, Reduction] = weakref.WeakKeyDictionary()
        self._alike: weakref.WeakValueDictionary[int, tf.Variable] = weakref.WeakValueDictionary()
        """The variables that are not distributed, and were found to be the same on all ranks."""
        self._unbuilt = UnbuiltLayers()
        self.drift = Drift(network, self.__contains__)

    def __contains__(self, variable: Any) -> bool:
        return id(storage(variable)) in self._reductions

    def holds(self, handle: tf.Tensor) -> bool:
        """Whether this is the handle of a distributed variable."""
        return any(
            (store := ref()) is not None and store.handle is handle for ref, _ in self._reductions.values()
        )

    def close(self) -> None:
        """Stop following the layers that are not built yet."""
        self._unbuilt.close()

    def add(self, models: Sequence[Any], reduction: Reduction) -> None:
        """Give layers, modules and variables rank 0's values, now or as soon as they are built."""
        parts = [part for model in models for part in parts_of(model)]
        self._modules.update(model for model in models if isinstance(model, tf.Module))
        self._layers.update((part, reduction) for part in layers_among(parts))
        self._admit(parts, reduction, again=True)

    def take_in(self, layer: Layer) -> None:
        """Give rank 0's values to the weights that a distributed layer has gained since."""
        if layer in self._layers:
            with tf.init_scope(), plain():
                self._admit([layer], self._layers[layer], again=False)

    def require_alike(self, variables: Sequence[Any]) -> None:
        """Refuse to train, on a batch, variables that are not distributed and differ between ranks."""
        for store in map(storage, variables):
            if id(store) not in self._alike:
                if not self._is_alike([store]):
                    raise ArgumentError(
                        f"The variable {store.name!r} is trained on a sharded batch, but is not distributed "
                        "and differs between ranks. Pass it, or its model, to rt.distribute."
                    )
                self._alike[id(store)] = store

    def remove(self, models: Sequence[Any]) -> None:
        """Stop treating layers, modules and variables as replicas."""
        parts = [part for model in models for part in parts_of(model)]
        self._modules.difference_update(model for model in models if isinstance(model, tf.Module))
        for variable in variables_in(parts):
            self._reductions.pop(id(storage(variable)), None)
        for layer in layers_among(parts):
            self._layers.pop(layer, None)
        self._unbuilt.forget(parts)

    def reductions(self, sources: Sequence[Any]) -> list[Reduction | None]:
        """Return the reduction of each source that is a distributed variable."""
        found = [self._reductions.get(id(storage(source)), (None, None))[1] for source in sources]
        unknown = {
            id(storage(s)) for s, r in zip(sources, found, strict=True) if not r and isinstance(s, VARIABLES)
        }
        for layer in list(self._layers) if unknown else ():
            late = [
                store for store in map(storage, layer.variables) if store is not None and store not in self
            ]
            if any(id(store) in unknown for store in late):
                # Eager code has used the weights already. A traced function has yet to run.
                if tf.executing_eagerly() and not self._is_alike([s for s in late if s.trainable]):
                    raise ArgumentError(
                        f"{layer.name!r} has gained the weight {late[0].name!r} since it was distributed, "
                        "and ranks differ in it. Call rt.distribute again after changing a model."
                    )
                self.take_in(layer)
                return self.reductions(sources)
        for module in self._modules if unknown else ():
            for variable in module.trainable_variables:
                if id(storage(variable)) in unknown:
                    raise ArgumentError(
                        f"The {type(module).__name__} made the variable {variable.name!r} after it was "
                        "distributed, so ranks may differ in it. Call the module once before rt.distribute."
                    )
        return found

    def _is_alike(self, stores: Sequence[tf.Variable]) -> bool:
        with tf.init_scope(), plain():
            return is_same_everywhere(self._peers, [store.numpy() for store in stores])

    def _admit(self, parts: Sequence[Any], reduction: Reduction, *, again: bool) -> None:
        stores = {id(store): store for store in map(storage, variables_in(parts)) if store is not None}
        fresh = {key: store for key, store in stores.items() if again or key not in self._reductions}
        for store in fresh.values():
            if self._peers.ops.is_global(store) or store.dtype.is_complex:
                kind = "complex" if store.dtype.is_complex else "sharded already"
                raise ArgumentError(f"distribute: {store.name!r} is {kind}. Use ordinary, real variables.")
        if fresh or again:
            copy_from_first(self._peers, list(fresh.values()), "model")
        for key, store in fresh.items():
            self._reductions[key] = (
                weakref.ref(store, functools.partial(self._reductions.pop, key)),
                reduction,
            )
        for state in random_states(parts):
            if id(state) in fresh:
                vary_seed(state, self._peers.index)
        self._unbuilt.follow(parts, functools.partial(self._build, reduction))

    def _build(
        self, reduction: Reduction, layer: Any, build: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        """Distribute a late layer's variables between their creation and their first use."""
        with creating_now():
            result = build(*args, **kwargs)
        with tf.init_scope(), plain():
            self._admit([layer], reduction, again=False)
        return result
