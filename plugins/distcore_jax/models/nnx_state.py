"""NNX variables that know their layout, so that unmodified layers compute on what a plan stores."""

import contextlib
import contextvars
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from distcore.sharding import Tiled
from distcore_jax import _private, patches
from distcore_jax.models import trees
from distcore_jax.models.optimizers import LaidOutTransformation, Layouts
from distcore_jax.models.sharded_parameter import ParameterLayout
from distcore_jax.models.structure import is_array

_as_stored = contextvars.ContextVar("as_stored", default=False)


def layout_of(leaf: Any) -> ParameterLayout | None:
    """Return the layout of a variable that has been given one."""
    return getattr(type(leaf), "distcore_layout", None)


def give_layout(variable: Any, stored: ParameterLayout) -> None:
    """Turn a variable into one of a subclass that has this layout. It stays the same object, and so tied."""
    _patch_flax()
    base = type(variable).__base__ if layout_of(variable) else type(variable)
    object.__setattr__(variable, "__class__", _subclass(base, stored))


@contextlib.contextmanager
def _reading_storage() -> Iterator[None]:
    token = _as_stored.set(True)
    try:
        yield
    finally:
        _as_stored.reset(token)


@functools.cache
def _subclass(base: Any, stored: ParameterLayout) -> type:
    class LaidOut(base):
        __slots__ = ()
        distcore_layout = stored

        @property
        def shape(self) -> Any:
            return self.get_raw_value().shape

        def __getattr__(self, name: str) -> Any:
            computes = hasattr(jax.Array, name) and not name.startswith("_") and name not in ("dtype", "ndim")
            if computes and not self.has_metadata(name):
                return getattr(self.get_value(), name)
            return base.__getattr__(self, name)

        def get_value(self, **where: Any) -> Any:
            raw = self.get_raw_value()
            return raw if _as_stored.get() else self._plain(stored.read(raw)).get_value(**where)

        def set_value(self, value: Any, **where: Any) -> None:
            raw = self.get_raw_value()
            plain = self._plain(stored.read(raw, gather=False) if where else raw)
            plain.set_value(value, **where)
            value = plain.get_raw_value()
            base.set_raw_value(self, stored.write(value) if is_array(value) else value)

        def set_raw_value(self, value: Any, **options: Any) -> None:
            base.set_raw_value(self, self._admitted(value), **options)

        def update_from_state(self, variable_state: Any) -> None:
            value = self._admitted(variable_state.get_raw_value())
            base.update_from_state(self, variable_state)
            _private.overwrite(base, self, value)

        def __nnx_repr__(self) -> Any:
            with _reading_storage():  # One rank may print alone, so this must not communicate.
                return iter(list(base.__nnx_repr__(self)))

        def __treescope_repr__(self, *arguments: Any) -> Any:
            with _reading_storage():
                return base.__treescope_repr__(self, *arguments)

        def _plain(self, value: Any) -> Any:
            return base.from_metadata(value, self.get_metadata())

        def _admitted(self, value: Any) -> Any:
            raw = self.get_raw_value()
            if isinstance(raw, Tiled) and isinstance(value, Mapping):  # `nnx.state` has taken it apart.
                return raw.around(value["storage"])
            if not is_array(value) or value.shape != stored.shape:
                return value
            is_local = not isinstance(value, jax.Array) or jax.typeof(value).sharding.mesh.empty
            return stored.write(value) if is_local or isinstance(raw, Tiled) else value

    LaidOut.__name__ = LaidOut.__qualname__ = base.__name__
    return LaidOut


@functools.cache
def _patch_flax() -> None:
    patches.NNX_VARIABLE.find()
    patches.NNX_OPTIMIZER.install(_splitting_state)


def _splitting_state(original: Any) -> Any:
    """Have an `nnx.Optimizer` that is made for a laid-out model equal one that `distribute` was given.

    Flax offers no hook for this. Left alone, it would keep the state whole, as layers read the parameters.
    """

    @functools.wraps(original)
    def initialize(self: Any, model: Any, tx: Any, *args: Any, **kwargs: Any) -> None:
        known = {entry.path: stored for entry in trees.entries(model) if (stored := layout_of(entry.leaf))}
        if not known:
            return original(self, model, tx, *args, **kwargs)
        layouts = Layouts(known, next(iter(known.values())))
        with _reading_storage():
            original(self, model, LaidOutTransformation(tx, layouts), *args, **kwargs)
        self.step.set_raw_value(layouts.replicated(()).write(jnp.asarray(self.step.get_raw_value())))
        for entry in trees.entries(self.opt_state):
            if trees.is_variable(entry.leaf) and isinstance(entry.value, Tiled):
                give_layout(entry.leaf, layouts.find(entry.path, entry.value.shape))

    return initialize
