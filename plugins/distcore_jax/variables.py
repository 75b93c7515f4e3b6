"""`VarWrapper` on JAX: `jax.Ref` and NNX variables. Flax is used only if the program has imported it."""

import contextlib
from collections.abc import Sequence
from typing import Any, Self

import jax
from jax import lax
from jax.core import Tracer
from jax.sharding import NamedSharding

from distcore import StackedVariable, TrackedVariable, UnsupportedError
from distcore.backend import PlacedVariable, Storage, Write
from distcore.sharding import Tiled
from distcore.tensors import Tensor
from distcore_jax import _private
from distcore_jax.models import trees
from distcore_jax.sharded import arrays

# Most of `jax.numpy` is compiled, and so takes only pytrees. A wrapper goes in, and its value comes out.
for _wrapper in (PlacedVariable, StackedVariable, TrackedVariable):
    jax.tree_util.register_pytree_node(
        _wrapper, lambda variable: ([variable.as_tensor()], None), lambda _, leaves: leaves[0]
    )


def wrap(native: object) -> Storage | None:
    """Return access to a reference or an NNX variable, and None for anything else."""
    if trees.is_variable(native):
        return NnxStorage(native)
    return RefStorage(native) if isinstance(native, jax.Ref) else None


class _Ordered(Storage):
    def after(self, results: Sequence[Any], value: Tensor) -> Tensor:
        if not results or _private.is_eager():
            return value
        written = [result for result in results if isinstance(result, Tracer) and _private.is_live(result)]
        if not jax.sharding.get_abstract_mesh().manual_axes:
            written.append(self.read())  # JAX has this read depend on every write before it.
        return lax.optimization_barrier((value, written))[0]


class RefStorage(_Ordered):
    def __init__(self, raw: Any) -> None:
        super().__init__(raw)
        self._sharding = None if isinstance(raw, Tracer) else raw.sharding

    @classmethod
    def holding(cls, value: jax.Array) -> Self:
        """Make a reference to a copy of an array."""
        with _exact(value):
            storage = cls(jax.new_ref(value))
        if not isinstance(storage.raw, Tracer):
            storage._sharding = value.sharding
        return storage

    def read(self) -> Tensor:
        with _exact(self.raw):
            value = self.raw[...]
            if isinstance(value, Tracer):
                return value
            # XLA drops axes that split nothing, and a reference commits even an ordinary array.
            if isinstance(self._sharding, NamedSharding):
                return arrays.lay_out(value, self._sharding)
        return _private.uncommit(value) if value.sharding.num_devices == 1 else value

    def write(self, value: Tensor, how: Write) -> None:
        with _exact(self.raw):
            value = lax.stop_gradient(value)
            self.raw[...] = value if how.update == "assign" else how.apply(self.raw[...], value)

    def replace(self, value: Tensor) -> None:
        self.raw, self._sharding = self.holding(value).raw, value.sharding


class NnxStorage(_Ordered):
    """The variable holds an array, a reference to one, or under a plan a `Tiled`."""

    def read(self) -> Tensor:
        if isinstance(held := self.raw.get_raw_value(), Tiled):
            return held.storage
        return RefStorage(held).read() if isinstance(held, jax.Ref) else self.raw.get_value()

    def write(self, value: Tensor, how: Write) -> None:
        if isinstance(held := self.raw.get_raw_value(), jax.Ref):
            return RefStorage(held).write(value, how)
        with _exact(value):
            value = lax.stop_gradient(how.apply(self.read(), value))
            self.raw.set_value(held.around(value) if isinstance(held, Tiled) else value)

    def replace(self, value: Tensor) -> None:
        if isinstance(self.raw.get_raw_value(), Tiled):
            raise UnsupportedError(
                "A plan has laid out this variable. Distribute a new model to change that."
            )
        is_ref = isinstance(self.raw.get_raw_value(), jax.Ref)
        self.raw.set_raw_value(RefStorage.holding(value).raw if is_ref else value)


def _exact(value: Any) -> contextlib.AbstractContextManager[Any]:
    return jax.enable_x64(True) if value.dtype.itemsize == 8 else contextlib.nullcontext()
