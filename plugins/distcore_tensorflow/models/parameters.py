"""A model's variables as a plan sees them."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import attrs
import keras
import numpy as np
import tensorflow as tf

from distcore import ArgumentError
from distcore.backend import Parameter, Use, head_size_of, projection_role, use_by_name
from distcore.tensors import TensorOps, nest
from distcore_tensorflow import _private
from distcore_tensorflow.tensors import VARIABLES, storage

MODELS = (keras.Layer, tf.Module)

_ATTENTION = (keras.layers.MultiHeadAttention, keras.layers.GroupQueryAttention)
_TRANSPOSED = (keras.layers.Conv1DTranspose, keras.layers.Conv2DTranspose, keras.layers.Conv3DTranspose)


class Described(NamedTuple):
    variable: Any
    parameter: Parameter
    is_convolved: bool
    """Whether it belongs to a convolution, whose weights DTensor needs whole."""


class _Owner(NamedTuple):
    path: str
    node: Any


def as_source(ops: TensorOps, tree: Any, leaf: Any, caller: str) -> Any:
    """Return a leaf of the nest that `caller` was given as a model: a model, a variable or a tensor."""
    if isinstance(leaf, MODELS) or ops.is_tensor(leaf):
        return leaf
    if isinstance(leaf, np.ndarray | np.generic):
        return ops.from_numpy(np.asarray(leaf))
    raise ArgumentError(
        f"{caller}: model{nest.path_of(ops, tree, leaf)} is a {type(leaf).__name__}. "
        "Pass a Keras model, a tf.Module, or a nest of variables or tensors."
    )


def describe(model: Any) -> list[Described]:
    """Return the weights of a layer, a module, or a nest of those and of variables or tensors."""
    found: dict[int, Described] = {}
    convolutions = set()
    for variable, owners in _walk("", model, ()):
        key, shape = id(variable if storage(variable) is None else storage(variable)), tuple(variable.shape)
        uses, head = _uses(shape, owners)
        if len(shape) > 2 and not isinstance(_layer(owners).node, keras.layers.EinsumDense):
            convolutions.add(uses[0].layer)
        if key in found:
            variable, known, _ = found[key]
            uses, head = tuple(dict.fromkeys([*known.uses, *uses])), known.head or head
        dtype = keras.backend.standardize_dtype(variable.dtype)
        trainable = getattr(variable, "trainable", True)
        found[key] = Described(variable, Parameter(shape, dtype, uses, trainable, head), False)
    return [
        each._replace(is_convolved=any(use.layer in convolutions for use in each.parameter.uses))
        for each in found.values()
    ]


def modules_in(model: Any) -> list[Any]:
    """Return the layers and modules that have weights, at any depth."""
    nodes = {id(owner.node): owner.node for _, owners in _walk("", model, ()) for owner in owners}
    return [node for node in nodes.values() if isinstance(node, MODELS)]


def appearances(model: Any) -> list[tuple[str, tuple[tuple[str, Any], ...]]]:
    """Return every path to a weight, with the path and the object of each step from the model to it."""
    return [(owners[-1].path, owners) for _, owners in _walk("", model, ())]


def _walk(path: str, node: Any, above: tuple[_Owner, ...]) -> Iterator[tuple[Any, tuple[_Owner, ...]]]:
    """Yield each variable with everything on the way to it, ending with itself."""
    if any(node is owner.node for owner in above):
        return
    if len(above) == nest.MAX_DEPTH:
        raise ArgumentError(f"The model is more than {nest.MAX_DEPTH} levels deep. Flatten it.")
    owners = (*above, _Owner(path, node))
    in_model = any(isinstance(owner.node, MODELS) for owner in above)
    if isinstance(node, VARIABLES) or (not in_model and hasattr(node, "shape") and hasattr(node, "dtype")):
        yield node, owners
        return
    for name, child in _children(node):
        yield from _walk(f"{path}.{name}" if path else str(name), child, owners)


def _children(node: Any) -> list[tuple[Any, Any]]:
    if isinstance(node, keras.Layer):
        return _layer_children(node)
    if isinstance(node, tf.Module):
        return [
            (name, value)
            for name, value in vars(node).items()
            if not name.startswith(_private.BOOKKEEPING_PREFIX)
        ]
    if isinstance(node, Mapping):
        return sorted(node.items(), key=lambda item: str(item[0]))
    return list(enumerate(node)) if isinstance(node, list | tuple) else []


def _layer_children(layer: keras.Layer) -> list[tuple[Any, Any]]:
    """Name children by their attributes, and those without one as Keras does."""
    by_name = isinstance(layer, (keras.Sequential, keras.Function, *_ATTENTION))
    own, inner = _private.contents_of(layer)
    public = [(name, value) for name, value in vars(layer).items() if not name.startswith("_")]
    hidden = [
        (name.lstrip("_"), value)
        for name, value in vars(layer).items()
        if name.startswith("_") and any(value is part for part in (*own, *inner))
    ]
    children = [] if by_name else [*public, *hidden]
    named = {id(leaf) for _, child in children for leaf in _leaves(child)}
    return children + [(part.name, part) for part in (*own, *inner) if id(part) not in named]


def _leaves(node: Any) -> list[Any]:
    is_container = isinstance(node, Mapping | list | tuple)
    return [leaf for _, child in _children(node) for leaf in _leaves(child)] if is_container else [node]


def _layer(owners: tuple[_Owner, ...]) -> _Owner:
    return owners[-2] if len(owners) > 1 else _Owner("", None)


def _uses(
    shape: tuple[int, ...], owners: tuple[_Owner, ...]
) -> tuple[tuple[Use, ...], tuple[int, int] | None]:
    """Return how the nearest layers use a variable, and its `Parameter.head`."""
    path, layer = _layer(owners)
    name = owners[-1].path[len(path) :].lstrip(".")
    use = use_by_name(path, name, shape)
    if isinstance(layer, keras.layers.EinsumDense):
        use = _einsum_use(layer.equation, Use(path, name), shape)
    elif isinstance(layer, _TRANSPOSED) and name == "kernel":
        use = attrs.evolve(use, in_dim=use.out_dim, out_dim=use.in_dim)
    parent = _layer(owners[:-1])
    role = projection_role(path)
    heads = {"in": use.in_dim, "out": use.out_dim, None: None}[role]
    if isinstance(parent.node, _ATTENTION):
        whole = Use(parent.path, owners[-1].path[len(parent.path) :].lstrip("."), out_dim=heads)
        return (use, whole), None if heads is None else (heads + 1, shape[heads + 1])
    size = None if heads is None else head_size_of(parent.node)
    if heads is None or not size:
        return (use,), None
    # The heads may have a dimension of their own, before that of their elements.
    apart = isinstance(layer, keras.layers.EinsumDense) and shape[heads + 1 : heads + 2] == (size,)
    return (use,), (heads + apart, size)


def _einsum_use(equation: str, use: Use, shape: tuple[int, ...]) -> Use:
    operands, _, result = equation.replace("...", "").partition("->")
    inputs, _, kernel = operands.partition(",")
    summed = next((dim for dim, letter in enumerate(kernel) if letter not in result), None)
    made = next((dim for dim, letter in enumerate(kernel) if letter not in inputs), None)
    if use.name == "kernel":
        return attrs.evolve(use, in_dim=summed, out_dim=made)
    if use.name != "bias" or made is None or equation.endswith("..."):
        return use
    # A bias lines up with the last dimensions of the result.
    dim = len(shape) - len(result) + result.index(kernel[made])
    return attrs.evolve(use, out_dim=dim) if dim >= 0 and shape[dim] > 1 else use
