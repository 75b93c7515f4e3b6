"""Leaving the padding out when a parameter's storage is copied to the host, as for NumPy or pickle."""

import copyreg
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from distcore import ShardingError
from distcore.sharding import Tiled
from distcore_jax import patches
from distcore_jax.guards import padded_sizes, padded_storage
from distcore_jax.guards.imports import install_after_import
from distcore_jax.guards.padding_rules import mark_of


def watch() -> None:
    """Start guarding, for the rest of the process."""
    to_numpy = patches.COPY_TO_HOST[0].find()

    def on_true_values(name: str, original: Callable[..., Any]) -> Callable[..., Any]:
        convert = jnp.asarray if name in ("__reduce__", "__iter__") else np.asarray

        @functools.wraps(original)
        def method(array: Any, *args: Any, **kwargs: Any) -> Any:
            if not (mark := mark_of(array)):
                return original(array, *args, **kwargs)
            if not (array.is_fully_addressable or array.is_fully_replicated):
                raise ShardingError(
                    f"A parameter of shape {mark.of} is split between processes, so this one cannot read "
                    "all of it. Call rt.gather on its tree, on every rank."
                )
            return getattr(convert(_cut(array, to_numpy(array))), name)(*args, **kwargs)

        return method

    for patch in patches.COPY_TO_HOST:
        patch.install(functools.partial(on_true_values, patch.target.rpartition(".")[2]))
    copyreg.pickle(Tiled, _reduce_tiled)
    install_after_import(patches.ALLGATHER, lambda gather: lambda inp, tiled: _cut(inp, gather(inp, tiled)))


def _cut(array: Any, values: np.ndarray) -> np.ndarray:
    """Drop the padding from an array's values, which may have one more dimension in front."""
    if not (mark := mark_of(array)):
        return values
    index: Any = (..., *map(slice, padded_sizes.true_shape(array.aval.shape, mark)))
    return np.ascontiguousarray(values[index])  # safetensors writes an array's memory as it lies.


def _reduce_tiled(tiled: Tiled) -> tuple[Any, ...]:
    padded_storage.note_storage(tiled)
    return _restored, (tiled.storage, tiled.tiling, tiled.dtype if tiled.storage is None else None)


def _restored(storage: Any, tiling: Any, dtype: Any) -> Any:
    """Return an ordinary array from a pickle, which has no padding, and a `Tiled` from a copy."""
    is_true = isinstance(storage, jax.Array | np.ndarray) and storage.shape == tiling.shape
    return storage if is_true and tiling.is_padded else Tiled(storage, tiling, dtype)
