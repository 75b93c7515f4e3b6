"""What a runtime remembers about its distributed models, for the steps that the program traces later."""

import warnings
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import jax
from jax.sharding import Mesh

from distcore.allreduce import Reduction
from distcore.backend import Tiling
from distcore.sharding import Tiled
from distcore_jax import _private
from distcore_jax.guards.local_values import LocalValues
from distcore_jax.models import nnx_state, structure, trees
from distcore_jax.models.sharded_parameter import ParameterLayout, is_staged
from distcore_jax.models.trees import Entry, Path


class Registry:
    """Recognises a model by its names and shapes, since traced arrays have no identity and no layout."""

    def __init__(self, mesh: Mesh, local_values: LocalValues, may_share_memory: bool) -> None:
        self.mesh = mesh
        """All devices in a line, as data parallelism uses them."""
        self.local_values = local_values
        self.may_share_memory = may_share_memory
        """Whether the job has several processes, with one CPU device each."""
        self.exchanges: Callable[..., Any] | None = None
        """What moves a traced step's exchanges to the shared-memory kernel, once a technique has any."""
        self._latest = Reduction("mean")
        self._reductions: dict[Any, Reduction] = {}
        self._deferring: set[Any] = set()
        """The models that have deferred since their last flush."""
        self._models: dict[Any, dict[Path, ParameterLayout]] = {}
        self._tilings: dict[Tiling, ParameterLayout] = {}
        self._in_use: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        """What `for_use` has returned, and must not gather a second time."""

    def add(self, model: Any, parameters: dict[Path, ParameterLayout]) -> None:
        """Note a model's layout, in place of that of any earlier model with its paths, shapes and mesh."""
        self._tilings.update({stored.tiling: stored for stored in parameters.values()})
        if structure.is_object(model):
            return
        self._models[_signature(model)] = parameters
        inner = model.get("params") if isinstance(model, Mapping) else getattr(model, "params", None)
        if inner is not None:
            self._models[_signature(inner)] = {p[1:]: s for p, s in parameters.items() if p[0] == "params"}

    def set_reduction(self, params: Any, reduction: Reduction) -> None:
        """Note how a model's gradients are reduced."""
        self._latest = self._reductions[key := _shapes(params)] = reduction
        self._deferring.update([key] * reduction.defer)

    def reduction(self, params: Any) -> Reduction:
        """Return how to reduce the gradients of a step that is being taken."""
        if (reduction := self._reductions.get(key := _shapes(params))) is not None:
            self._deferring.update([key] * reduction.defer)
            return reduction
        if self._latest.is_stateful:
            warnings.warn(
                "value_and_grad got other parameters than distribute did, so it neither defers nor feeds "
                "errors back. Distribute each model on its own, as it will be differentiated.",
                stacklevel=4,
            )
        return self._latest.stateless()

    def defers(self, params: Any) -> bool:
        """Whether the model was distributed with ``defer=True``."""
        return self._reductions.get(_shapes(params), self._latest.stateless()).defer

    def holds_gradients(self, params: Any) -> bool:
        """Whether gradients of a model like this one may be waiting for the next step."""
        return bool(self._deferring) and _shapes(params) in self._deferring

    def flushed(self, params: Any) -> None:
        """Note that the model's deferred gradients have been handed out."""
        self._deferring.discard(_shapes(params))

    def layouts(self, params: Any) -> dict[Path, ParameterLayout]:
        """Return the known layouts of what a loss is differentiated by."""
        if not self._tilings:
            return {}
        known = {e.path: stored for e in trees.entries(params) if (stored := nnx_state.layout_of(e.leaf))}
        return known or self._models.get(_signature(params), {})

    def for_use(self, tree: Any, layouts: dict[Path, ParameterLayout]) -> Any:
        """Return a pytree as a model computes on it. NNX variables see to that themselves."""

        def read(entry: Entry) -> Any:
            leaf = entry.leaf
            if not trees.is_tensor(leaf) or entry.is_bare_attribute:
                return leaf
            stored = self._tilings.get(leaf.tiling) if isinstance(leaf, Tiled) else layouts.get(entry.path)
            if stored is None or id(leaf) in self._in_use:
                return leaf
            value = stored.read(leaf)
            if is_staged(value):
                self._in_use[id(value)] = value
            return value

        return trees.replace(tree, read) if self._tilings else tree


def _signature(tree: Any) -> tuple[Any, ...]:
    found = []
    for keys, leaf in jax.tree.leaves_with_path(tree):
        if isinstance(leaf, jax.Array):
            value = _private.concrete_value(leaf)
            mesh = jax.typeof(leaf if value is None else value).sharding.mesh
            found.append((keys, leaf.shape, mesh.shape_tuple))
    return tuple(found)


def _shapes(params: Any) -> tuple[Any, ...]:
    return tuple((path, getattr(leaf, "shape", ())) for path, leaf in jax.tree.leaves_with_path(params))
