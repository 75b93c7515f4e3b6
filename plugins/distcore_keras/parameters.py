"""A model's variables as a plan sees them."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import attrs
import keras

from distcore import ArgumentError
from distcore.backend import Parameter, Use, head_size_of, projection_role, use_by_name
from distcore.tensors import nest
from distcore_keras import _private
from distcore_keras._private import storage

_ATTENTION = (keras.layers.MultiHeadAttention, keras.layers.GroupQueryAttention)
_TRANSPOSED = (keras.layers.Conv1DTranspose, keras.layers.Conv2DTranspose, keras.layers.Conv3DTranspose)


class Described(NamedTuple):
    variable: Any
    parameter: Parameter
    is_convolved: bool
    """Whether it belongs to a convolution, whose weights a compiler may need whole."""


class _Owner(NamedTuple):
    path: str
    node: Any


Route = tuple[_Owner, ...]
"""The path and the object of each step from a model to one of its weights, which comes last."""


class Structure:
    """Finds the weights in Keras layers, in the framework's own modules, and in nests of both."""

    def __init__(self, module: Any, variable: Any, attributes: Callable[[Any], Mapping[str, Any]]) -> None:
        """Take the framework's classes, and a function that lists what one of its modules holds."""
        self.models, self.variables = (keras.Layer, module), (keras.Variable, variable)
        self._attributes = attributes

    def describe(self, model: Any) -> list[Described]:
        """Return the weights of a layer, a module, or a nest of those and of variables or tensors."""
        found: dict[int, Described] = {}
        convolutions = set()
        for owners in self.routes(model):
            variable = owners[-1].node
            key, shape = (
                id(variable if storage(variable) is None else storage(variable)),
                tuple(variable.shape),
            )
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

    def modules_in(self, model: Any) -> list[Any]:
        """Return the layers and modules that have weights, at any depth."""
        nodes = {id(owner.node): owner.node for route in self.routes(model) for owner in route}
        return [node for node in nodes.values() if isinstance(node, self.models)]

    def routes(self, node: Any, path: str = "", above: Route = ()) -> list[Route]:
        """Return every route to a weight. A tied weight has several."""
        if any(node is owner.node for owner in above):
            return []
        if len(above) == nest.MAX_DEPTH:
            raise ArgumentError(f"The model is more than {nest.MAX_DEPTH} levels deep. Flatten it.")
        route = (*above, _Owner(path, node))
        in_model = any(isinstance(owner.node, self.models) for owner in above)
        if isinstance(node, self.variables) or (
            not in_model and hasattr(node, "shape") and hasattr(node, "dtype")
        ):
            return [route]
        if isinstance(node, keras.Layer):
            children = _layer_children(node)
        else:
            children = list(self._attributes(node).items()) if isinstance(node, self.models) else _items(node)
        prefix = f"{path}." if path else ""
        return [each for name, child in children for each in self.routes(child, f"{prefix}{name}", route)]


def _items(node: Any) -> list[tuple[Any, Any]]:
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
    return [leaf for _, child in _items(node) for leaf in _leaves(child)] if is_container else [node]


def _layer(owners: Route) -> _Owner:
    return owners[-2] if len(owners) > 1 else _Owner("", None)


def _uses(shape: tuple[int, ...], owners: Route) -> tuple[tuple[Use, ...], tuple[int, int] | None]:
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
