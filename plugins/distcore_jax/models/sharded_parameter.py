"""How one tensor of a model is stored under a plan, gathered for use, and written back."""

import functools
from typing import Any

import attrs
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from distcore import ArgumentError, ShardingError
from distcore.backend import Tiling
from distcore.sharding import Tiled
from distcore_jax import _private
from distcore_jax.models import replicas
from distcore_jax.sharded import arrays


@attrs.frozen(cache_hash=True)
class ParameterLayout:
    """A tensor's layout. Its methods also take what `scan` or `vmap` leave of it: the last dimensions."""

    tiling: Tiling
    mesh: Mesh
    batch_axes: tuple[str, ...]
    reshard_after_forward: bool

    @property
    def shape(self) -> tuple[int, ...]:
        return self.tiling.shape

    @property
    def gathered_dims(self) -> list[int]:
        """The dimensions of which a device uses more than it stores."""
        return [dim for dim in range(len(self.shape)) if set(self.axes_of(dim)) & set(self.batch_axes)]

    @property
    def is_gathered(self) -> bool:
        return bool(self.gathered_dims)

    @property
    def sharding(self) -> NamedSharding:
        return self._sharding(len(self.shape))

    def axes_of(self, dim: int) -> tuple[str, ...]:
        """Return the axes, of more than one device, that split a dimension."""
        return tuple(axis for axis in self.tiling.spec.axes_of(dim) if self.mesh.shape[axis] > 1)

    @property
    def in_use(self) -> NamedSharding:
        """The layout on which a model computes."""
        return self._sharding(len(self.shape), self.batch_axes)

    def holds(self, value: Any) -> bool:
        """Whether a value is laid out like this already. One that is split in another way is an error."""
        if isinstance(value, Tiled):
            same, split = value.tiling == self.tiling, True
        elif isinstance(value, jax.Array) and value.sharding.num_devices > 1:
            same = not self.tiling.is_padded and value.sharding.is_equivalent_to(self.sharding, value.ndim)
            split = not value.is_fully_replicated
        else:
            return False
        if split and not same:
            raise ArgumentError(
                f"distribute: an array of shape {value.shape} is split between devices, but not as the plan "
                f"says, which is {self.tiling.spec!r}. Pass whole arrays, or the plan that laid it out."
            )
        return same

    def place(self, whole: jax.Array) -> Any:
        """Keep this process's share of a value that all processes have."""
        placed = replicas.place(self._padded(replicas.on_host_if_free(whole)), self.sharding, "distribute")
        return self.around(placed)

    def around(self, storage: jax.Array) -> Any:
        """Return padded storage as a `Tiled`, and other storage as it is."""
        return Tiled(storage, self.tiling) if self.tiling.is_padded else storage

    def read(self, value: Any, *, gather: bool = True) -> Any:
        """Return a stored value without padding. Its gradient is laid out as it is stored."""
        if not isinstance(value, Tiled):
            return self._read(value, gather) if is_staged(value) and self._is_tail(value.shape) else value
        storage: Any = value.storage
        lost = len(self.shape) - storage.ndim
        if lost < 0 or self.tiling.storage_shape != (*self.shape[:lost], *storage.shape):
            raise ShardingError(
                f"{value!r} is stored with padding, as {self.tiling.storage_shape}, but is used as "
                f"{storage.shape}. Split only dimensions that divide, or that no scan or vmap runs over."
            )
        return self._read(storage, gather) if is_staged(storage) else _read_now(self, storage, gather)

    def write(self, value: Any) -> Any:
        """Return a value without padding as it is stored."""
        if isinstance(value, Tiled) or not self._is_tail(jnp.shape(value)):
            return value
        if is_staged(value) or _private.is_staging():
            return self.around(self.storage_of(value))
        if isinstance(value, jax.Array):
            held: Any = _private.concrete_value(value)
            if not self.tiling.is_padded and held.sharding == self.sharding:
                return value
            value = arrays.reachable(value, self.sharding)
        return self.around(_write_now(self, value))

    def storage_of(self, value: jax.Array) -> jax.Array:
        """Pad and constrain a value in traced code."""
        return self._constrain(self._padded(value))

    def _read(self, storage: jax.Array, gather: bool) -> jax.Array:
        value, shape = self._constrain(storage), self.shape[len(self.shape) - storage.ndim :]
        if value.shape != shape:  # Within a program, XLA splits sizes that do not divide by the same rule.
            value = self._constrain(lax.slice(value, (0,) * len(shape), shape))
        return self._constrain(value, self.batch_axes) if gather and self.is_gathered else value

    def _is_tail(self, shape: tuple[int, ...]) -> bool:
        return len(shape) <= len(self.shape) and self.shape[len(self.shape) - len(shape) :] == shape

    def _padded(self, value: Any) -> Any:
        if not self.tiling.is_padded:
            return value
        gaps = self.tiling.spec.padding(self.shape)[len(self.shape) - value.ndim :]
        widths = [(0, gap) for gap in gaps]
        return np.pad(value, widths) if isinstance(value, np.ndarray) else jnp.pad(value, widths)

    def _constrain(self, value: jax.Array, without: tuple[str, ...] = ()) -> jax.Array:
        if jax.sharding.get_abstract_mesh().manual_axes:
            return value
        return lax.with_sharding_constraint(value, self._sharding(jnp.ndim(value), without))

    def _sharding(self, ndim: int, without: tuple[str, ...] = ()) -> NamedSharding:
        """Spell a layout as `jax.jit` does for its results, or the second step would be compiled anew."""
        entries = [
            tuple(axis for axis in self.axes_of(dim) if axis not in without)
            for dim in range(len(self.shape) - ndim, len(self.shape))
        ]
        while entries and not entries[-1]:
            entries.pop()
        return NamedSharding(self.mesh, PartitionSpec(*(axes or None for axes in entries)))


def is_staged(value: Any) -> bool:
    """Whether this is an array in a program that is being compiled."""
    return isinstance(value, jax.Array) and _private.concrete_value(value) is None


@functools.partial(jax.jit, static_argnums=(0, 2))
def _read_now(stored: ParameterLayout, storage: jax.Array, gather: bool) -> jax.Array:
    return stored._read(storage, gather)


_write_now = jax.jit(ParameterLayout.storage_of, static_argnums=0)
