"""Keeping padding out of copies on the host, as for NumPy and pickle, and out of other libraries' files.

Orbax, Flax and safetensors write a pytree's leaves, and the leaf of a `Tiled` is its padded storage. They
have no hook for that, so the functions through which they save and restore are wrapped.
"""

import copyreg
import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from distcore import ShardingError
from distcore.backend import Tiling, after_import
from distcore.sharding import Tiled
from distcore_jax import patches
from distcore_jax.guards import padded_sizes, padded_storage
from distcore_jax.guards.padded_storage import is_tiled
from distcore_jax.guards.padding_rules import mark_of


@functools.cache
def watch() -> None:
    """Start guarding, for the rest of the process."""
    _watch_copies()
    patches.ORBAX_SAVE.install_after_import(_saving_unpadded)
    patches.ORBAX_RESTORE.install_after_import(_restoring_padded)
    after_import("flax.serialization", _extend_flax)
    for patch in patches.SAFETENSORS:
        patch.install_after_import(_refusing_storage)


def _map_tiled(function: Any, tree: Any) -> Any:
    return jax.tree.map(lambda node: function(node) if is_tiled(node) else node, tree, is_leaf=is_tiled)


def _unpadded_sharding(sharding: Any, tiling: Tiling) -> Any:
    """Return a sharding without the splits that need padding, which JAX cannot make."""
    if not isinstance(sharding, NamedSharding):
        return sharding
    pairs = zip(sharding.spec, tiling.spec.padding(tiling.shape), strict=False)
    return sharding.update(spec=PartitionSpec(*(None if gap else axes for axes, gap in pairs)))


def _unpadded(tiled: Tiled) -> Any:
    """Return the true tensor, or what stands for it in a tree of the same structure. It may communicate."""
    held: Any = tiled.storage
    if held is None:
        raise ShardingError(f"This process has no device in the mesh of {tiled!r}. Save rt.gather's result.")
    if isinstance(held, np.ndarray):
        return held[tuple(map(slice, tiled.shape))]
    if isinstance(held, jax.Array):
        return _resize(tiled.shape, _unpadded_sharding(held.sharding, tiled.tiling))(held)
    changes = dict.fromkeys(("shape", "global_shape"), tiled.shape)
    changes["sharding"] = _unpadded_sharding(getattr(held, "sharding", None), tiled.tiling)
    changes = {name: value for name, value in changes.items() if getattr(held, name, None) is not None}
    if isinstance(held, jax.ShapeDtypeStruct):
        return held.update(**changes)
    return dataclasses.replace(held, **changes) if changes else held


def _padded(value: Any, like: Tiled) -> Any:
    sharding = getattr(like.storage, "sharding", None)
    if not isinstance(value, jax.Array) or sharding is None:
        return value
    return like.around(_resize(like.tiling.storage_shape, sharding)(value))


@functools.lru_cache(maxsize=256)
def _resize(shape: tuple[int, ...], sharding: Any) -> Any:
    def resize(array: jax.Array) -> jax.Array:
        kept = lax.slice(array, (0,) * len(shape), tuple(map(min, shape, array.shape)))
        return jnp.pad(kept, [(0, new - old) for new, old in zip(shape, kept.shape, strict=True)])

    return jax.jit(resize, out_shardings=sharding)


def _refuse_storage(name: str, value: Any) -> None:
    """Raise for a padded leaf. A copy of one is recognised by its shape and a name that ends in "storage"."""
    mark = mark_of(value)
    if name.rstrip("']").endswith("storage"):
        mark = mark or padded_storage.of_storage_shape(getattr(value, "shape", None))
    if mark:
        raise ShardingError(
            f"{name!r} is the storage of a tensor of shape {mark.of}, whose padding would end up in the "
            "file. Call rt.untile on the tree before you take it apart, or save with dc.checkpoint."
        )


def _without_padding(args: Any, *names: str) -> Any:
    return dataclasses.replace(args, **{name: _map_tiled(_unpadded, getattr(args, name)) for name in names})


def _saving_unpadded(save: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(save)
    async def async_save(self: Any, directory: Any, args: Any) -> Any:
        if any(map(is_tiled, jax.tree.leaves(args.item, is_leaf=is_tiled))):
            args = _without_padding(args, "item", "save_args")
        for path, leaf in jax.tree.leaves_with_path(args.item):
            _refuse_storage(jax.tree_util.keystr(path), leaf)
        return await save(self, directory, args)

    return async_save


def _restoring_padded(restore: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(restore)
    def restore_padded(self: Any, directory: Any, args: Any = None) -> Any:
        leaves = jax.tree.leaves_with_path(getattr(args, "item", None), is_leaf=is_tiled)
        targets = {path: leaf for path, leaf in leaves if is_tiled(leaf)}
        if not targets:
            return restore(self, directory, args)
        outlines = dataclasses.replace(args, item=_map_tiled(_outline, args.item))
        restored = restore(self, directory, _without_padding(outlines, "item", "restore_args"))
        return jax.tree.map_with_path(lambda at, x: _padded(x, targets[at]) if at in targets else x, restored)

    return restore_padded


def _outline(tiled: Tiled) -> Tiled:
    held = tiled.storage
    if isinstance(held, jax.Array):
        return tiled.around(jax.ShapeDtypeStruct(held.shape, held.dtype, sharding=held.sharding))
    return tiled


def _extend_flax(serialization: Any) -> None:
    def state_of(tiled: Tiled) -> Any:
        # Often one process serializes alone, so this must not communicate. Flax cannot write a `Tiled`.
        held = tiled.storage
        is_here = isinstance(held, np.ndarray) or getattr(held, "is_fully_addressable", False)
        return _unpadded(tiled) if is_here else tiled

    serialization.register_serialization_state(Tiled, state_of, lambda _, state: state)


def _refusing_storage(save: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(save)
    def checked(tensors: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        for name, value in tensors.items():
            _refuse_storage(str(name), value)
        return save(tensors, *args, **kwargs)

    return checked


def _watch_copies() -> None:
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
    patches.ALLGATHER.install_after_import(lambda gather: lambda inp, tiled: _cut(inp, gather(inp, tiled)))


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
