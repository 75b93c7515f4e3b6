"""Keeping Optax's state laid out like the parameters, and hiding their padding from it."""

from typing import Any

import attrs
import jax

from distcore.backend import Tiling
from distcore.sharding import ShardingSpec
from distcore_jax.models import trees
from distcore_jax.models.sharded_parameter import ParameterLayout
from distcore_jax.models.trees import Entry, Path


class Layouts:
    """Finds the layout of a tensor in any tree that mirrors the parameters, or holds some that do."""

    def __init__(self, parameters: dict[Path, ParameterLayout], scalar: ParameterLayout) -> None:
        """`scalar` is the layout of any tensor on the mesh."""
        self.parameters = parameters
        self._scalar = scalar
        self._whole = {(path, stored.shape): stored for path, stored in parameters.items()}
        # An optimizer may have been given only a branch of the model.
        self._ends = {
            (path[start:], stored.shape): stored
            for path, stored in reversed(list(parameters.items()))
            for start in range(1, len(path))
        }

    def of(self, entry: Entry) -> ParameterLayout:
        """Return how a tensor of the model or of its optimizer is stored."""
        shape = entry.value.shape
        return self.replicated(shape) if entry.is_bare_attribute else self.find(entry.path, shape)

    def find(self, path: Path, shape: tuple[int, ...]) -> ParameterLayout:
        """Return the layout of the parameter of this shape whose path ends most alike, or else no split."""
        for start in range(len(path) + 1):
            key = path[start:], tuple(shape)
            if stored := self._whole.get(key) or self._ends.get(key):
                return stored
        return self.replicated(shape)

    def replicated(self, shape: tuple[int, ...]) -> ParameterLayout:
        """Return the layout in which every device has all of a tensor."""
        spec = ShardingSpec(self._scalar.tiling.spec.mesh, (None,) * len(shape))
        return attrs.evolve(self._scalar, tiling=Tiling(tuple(shape), spec))

    def read(self, tree: Any) -> Any:
        """Return the tensors of a tree without padding, but still split."""
        return trees.map_tensors(lambda path, x: self.find(path, x.shape).read(x, gather=False), tree)

    def write(self, tree: Any) -> Any:
        """Undo `read`."""
        return trees.map_tensors(lambda path, x: self.find(path, x.shape).write(x), tree)


class LaidOutTransformation:
    """An Optax transformation that takes and returns tensors as they are stored."""

    def __init__(self, inner: Any, layouts: Layouts) -> None:
        self._inner: Any = inner._inner if isinstance(inner, LaidOutTransformation) else inner
        self._layouts = layouts

    def init(self, params: Any) -> Any:
        """Return the first state. It is compiled, so that no process makes more than its share."""
        layouts = self._layouts
        return jax.jit(lambda params: layouts.write(self._inner.init(layouts.read(params))))(params)

    def update(self, updates: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        """Return the updates and the next state."""
        *arguments, extra = map(self._layouts.read, (updates, state, params, extra))
        updates, state = self._inner.update(*arguments, **extra)
        return self._layouts.write(updates), self._layouts.write(state)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._inner, name)
