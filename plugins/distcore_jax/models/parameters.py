"""Describing a pytree or an NNX model to a plan."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp

from distcore.backend import Parameter, Use, head_size_of, projection_role, use_by_name
from distcore_jax.models import trees
from distcore_jax.models.replicas import is_key
from distcore_jax.models.structure import is_nnx
from distcore_jax.models.trees import Entry, Path

_PROJECTIONS = ("query", "key", "value", "out")
"""The layers of Flax's multi-head attention, in Linen and in NNX."""


def describe(model: Any) -> list[tuple[Parameter, list[Entry]]]:
    """Return each tensor of a model with its paths. Random state and an optimizer's are left out.

    Only an NNX variable can be tied: to JAX, an array at two places of a pytree is two parameters.
    """
    groups: dict[Any, list[Entry]] = defaultdict(list)
    for entry in filter(_is_described, trees.entries(model)):
        groups[id(entry.leaf) if trees.is_variable(entry.leaf) else entry.path].append(entry)
    shapes = {entry.path: tuple(entry.value.shape) for group in groups.values() for entry in group}
    attentions = {path[:-2] for path in shapes if len(path) > 1 and projection_role(path[-2]) == "out"}
    described = []
    for group in groups.values():
        first = group[0]
        found = [_uses(entry, shapes, attentions) for entry in group]
        uses = tuple(use for each, _ in found for use in each)
        head = next((head for _, head in found if head), None)
        dtype = first.value.dtype.name
        described.append((Parameter(shapes[first.path], dtype, uses, _is_trainable(first), head), group))
    return described


def dotted(path: Path) -> str:
    """Return a path as plans spell it, which is without Linen's ``params`` collection."""
    while len(path) > 1 and path[0] == "params":  # A `TrainState` may hold all variables in its own `params`.
        path = path[1:]
    return ".".join(path)


def _is_described(entry: Entry) -> bool:
    if "opt_state" in entry.path or any(is_nnx(entry.leaf, k) for k in ("RngState", "OptState")):
        return False
    return trees.is_tensor(entry.value) and not (is_key(entry.value) or entry.is_bare_attribute)


def _is_trainable(entry: Entry) -> bool:
    if trees.is_variable(entry.leaf):
        return is_nnx(entry.leaf, "Param")
    return jnp.issubdtype(entry.value.dtype, jnp.inexact) and entry.path[:1] != ("batch_stats",)


def _uses(
    entry: Entry, shapes: Mapping[Path, tuple[int, ...]], attentions: set[Path]
) -> tuple[list[Use], tuple[int, int] | None]:
    """Return the uses that one path stands for, and `Parameter.head`."""
    layer, _, name = dotted(entry.path).rpartition(".")
    shape, parent = shapes[entry.path], entry.path[:-2]
    if len(entry.path) > 1 and entry.path[-2] in _PROJECTIONS and _is_flax_attention(parent, shapes):
        return _attention_uses(layer, name, shape)
    use = _layer_use(entry.owners[-1] if entry.owners else None, layer, name, shape)
    if parent not in attentions or len(entry.owners) < 2 or (role := projection_role(layer)) is None:
        return [use], None
    attention = entry.owners[-2]
    size = head_size_of(attention) or head_size_of(getattr(attention, "config", None))
    dim = use.out_dim if role == "out" else use.in_dim
    # A layer with a dimension for the heads alone cannot be split through one.
    is_flat = _feature_dims(entry.owners[-1], role) == 1
    return [use], (dim, size) if size and dim is not None and is_flat else None


def _feature_dims(layer: Any, side: str) -> int:
    features = getattr(layer, f"{side}_features", None)
    return len(features) if isinstance(features, tuple) else 1


def _layer_use(owner: Any, layer: str, name: str, shape: tuple[int, ...]) -> Use:
    """Count dimensions from the end, since layers that are stacked for a scan have one more in front."""
    use, ndim = use_by_name(layer, name, shape), len(shape)
    if name not in ("kernel", "bias") or not hasattr(owner, "out_features"):
        return use
    inputs, outputs = _feature_dims(owner, "in"), _feature_dims(owner, "out")
    if name == "bias":
        return Use(layer, name, out_dim=ndim - outputs) if ndim >= outputs else use
    if getattr(owner, "transpose_kernel", False):
        return Use(layer, name, in_dim=ndim - 1, out_dim=ndim - 2)
    return Use(layer, name, ndim - outputs - inputs, ndim - outputs) if ndim >= inputs + outputs else use


def _is_flax_attention(path: Path, shapes: Mapping[Path, tuple[int, ...]]) -> bool:
    """Go by shapes, since Linen's parameters come without their layers."""
    query, key, value, out = (shapes.get((*path, name, "kernel"), ()) for name in _PROJECTIONS)
    return len(query) == len(key) == len(value) == len(out) >= 3 and query[-2:] == out[-3:-1]


def _attention_uses(
    layer: str, name: str, shape: tuple[int, ...]
) -> tuple[list[Use], tuple[int, int] | None]:
    """Kernels are ``[in, heads, head]``, but ``[heads, head, out]`` in the output projection."""
    attention, _, projection = layer.rpartition(".")
    inner, last = f"{projection}.{name}", len(shape) - 1
    if projection != "out":
        own = Use(layer, name, last - 2 if name == "kernel" else None, last - 1)
        return [own, Use(attention, inner, out_dim=last - 1)], (last, shape[last])
    if name != "kernel":
        return [Use(layer, name, out_dim=last), Use(attention, inner)], None
    uses = [Use(layer, name, last - 2, last), Use(attention, inner, out_dim=last - 2)]
    return uses, (last - 1, shape[last - 1])
