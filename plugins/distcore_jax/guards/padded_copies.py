"""Leaving the padding out when a parameter's storage is copied to the host, as for NumPy or pickle."""

import copyreg
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from distcore.sharding import Tiled
from distcore_jax._private import ConcreteArray
from distcore_jax.guards import _private, padded_sizes, padded_storage
from distcore_jax.guards.imports import after_import
from distcore_jax.guards.padding_rules import Padded


@functools.cache
def watch() -> None:
    """Start guarding, for the rest of the process."""
    to_numpy = ConcreteArray.__array__

    def on_true_values(name: str, convert: Callable[[np.ndarray], Any]) -> None:
        original = getattr(ConcreteArray, name)

        @functools.wraps(original)
        def method(array: Any, *args: Any, **kwargs: Any) -> Any:
            if not isinstance(padded_storage.marks.get(array), Padded):
                return original(array, *args, **kwargs)
            return getattr(convert(_cut(array, to_numpy(array))), name)(*args, **kwargs)

        setattr(ConcreteArray, name, method)

    for name in ("__array__", "tolist", "tobytes"):
        on_true_values(name, np.asarray)
    on_true_values("__reduce__", jnp.asarray)
    copyreg.pickle(Tiled, _reduce_tiled)
    after_import(_private.MULTIHOST_UTILS, _extend_allgather)


def _cut(array: Any, values: np.ndarray) -> np.ndarray:
    """The values may have one more dimension in front than the array."""
    if not isinstance(mark := padded_storage.marks.get(array), Padded):
        return values
    index: Any = (..., *map(slice, padded_sizes.true_shape(array, mark)))
    return np.ascontiguousarray(values[index])  # safetensors writes an array's memory as it lies.


def _reduce_tiled(tiled: Tiled) -> tuple[Any, ...]:
    padded_storage.note_storage(tiled)
    return _restored, (tiled.storage, tiled.tiling, tiled.dtype if tiled.storage is None else None)


def _restored(storage: Any, tiling: Any, dtype: Any) -> Any:
    """A pickle has lost the padding, and gives an ordinary array. A copy has not."""
    is_true = isinstance(storage, jax.Array | np.ndarray) and storage.shape == tiling.shape
    return storage if is_true and tiling.is_padded else Tiled(storage, tiling, dtype)


def _extend_allgather(module: Any) -> None:
    gather = getattr(module, _private.GATHERING_A_LEAF)

    def without_padding(leaf: Any, *args: Any, **kwargs: Any) -> np.ndarray:
        return _cut(leaf, gather(leaf, *args, **kwargs))

    setattr(module, _private.GATHERING_A_LEAF, without_padding)
