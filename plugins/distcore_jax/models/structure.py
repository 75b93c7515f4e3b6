"""Pytrees and Flax NNX objects, seen as plain arrays. Flax is used only if the program has imported it."""

import sys
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from distcore import ArgumentError, VarWrapper


def is_array(value: object) -> bool:
    """Whether this is a JAX or NumPy array."""
    return isinstance(value, jax.Array | np.ndarray | np.generic)


def replace_leaves(tree: Any, replace: Callable[[list[Any]], list[Any]]) -> Any:
    """Replace all leaves of a pytree in one call. NNX objects in it are updated in place."""
    leaves, structure = jax.tree.flatten(tree, is_leaf=is_object)
    objects = [leaf for leaf in leaves if is_object(leaf)]
    state = _nnx().state(objects) if objects else None
    values, layout = jax.tree.flatten(([None if is_object(leaf) else leaf for leaf in leaves], state))
    replaced, state = layout.unflatten(replace(values))
    if objects:
        _nnx().update(objects, state)
    return structure.unflatten(old if new is None else new for old, new in zip(leaves, replaced, strict=True))


def check_model(model: Any) -> None:
    """Refuse an object whose arrays JAX cannot see, so that ranks would silently keep their own."""
    opaque = jax.tree_util.all_leaves([model]) and not _is_mutable(model)
    if opaque and not (is_array(model) or isinstance(model, int | float)):
        raise ArgumentError(
            f"distribute: the model is a {type(model).__name__}, in which JAX sees no arrays. "
            "Pass its parameters as a pytree, or an NNX module."
        )


def flatten(tree: Any) -> tuple[list[Any], Callable[[list[Any]], Any]]:
    """Return a pytree's leaves, and a function that rebuilds it around others. NNX ties are kept."""
    if not _has_objects(tree):
        leaves, structure = jax.tree.flatten(tree)
        return leaves, structure.unflatten
    graph, state = _nnx().split(tree)
    leaves, structure = jax.tree.flatten(state)
    return leaves, lambda new: _nnx().merge(graph, structure.unflatten(new))


def parameters(model: Any) -> Any:
    """Return the pytree that a model's gradients mirror."""
    return _nnx().state(model, _nnx().Param) if _has_objects(model) else model


class Objective:
    """One call of a loss function, as a pure function of parameters and of other arrays.

    Attributes:
        params: The pytree to differentiate by.
        arguments: The arrays among the call's further arguments, of which some may be the batch.
        state: All else that the NNX objects in the call hold.
    """

    def __init__(
        self, loss_fn: Callable[..., Any], has_aux: bool, model: Any, args: Any, kwargs: Any
    ) -> None:
        self._loss_fn = loss_fn
        self._has_aux = has_aux
        self._leaves, self._structure = jax.tree.flatten(
            (args, kwargs), is_leaf=lambda node: _is_mutable(node) or isinstance(node, VarWrapper)
        )
        self.arguments = [leaf for leaf in self._leaves if is_array(leaf)]
        self._objects = {str(i): leaf for i, leaf in enumerate(self._leaves) if _is_mutable(leaf)}
        self.params, self.state = model, None
        if _has_objects(model):
            self._objects["model"] = model
        if self._objects:
            nnx = _nnx()
            self._graph, params, self.state = nnx.split(
                self._objects, lambda path, value: path[0] == "model" and isinstance(value, nnx.Param), ...
            )
            if "model" in self._objects:
                self.params = params.get("model", nnx.State({}))

    def __call__(self, params: Any, arguments: list[Any], state: Any) -> tuple[Any, tuple[Any, Any]]:
        """Return the loss, and with it the auxiliary result and the changes to pass to `commit`."""
        objects = {}
        if self._objects:
            states = [_nnx().State({"model": params})] if "model" in self._objects else []
            objects = _nnx().merge(self._graph, *states, state, copy=True)
        before = {path: jax.tree.leaves(value) for path, value in _variables(objects)}
        arrays = iter(arguments)
        args, kwargs = self._structure.unflatten(
            next(arrays) if is_array(leaf) else objects.get(str(i), leaf)
            for i, leaf in enumerate(self._leaves)
        )
        result = self._loss_fn(objects.get("model", params), *args, **kwargs)
        if self._has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
            raise ArgumentError("value_and_grad: with has_aux=True, the function must return (loss, aux).")
        loss, aux = result if self._has_aux else (result, None)
        changes = [
            (path, value)
            for path, value in _variables(objects)
            if list(map(id, jax.tree.leaves(value))) != list(map(id, before.get(path, [])))
        ]
        return loss, (aux, _nnx().from_flat_state(changes) if changes else None)

    def commit(self, changes: Any) -> None:
        """Store in the caller's NNX objects what the loss function changed."""
        if changes is not None:
            _nnx().update(self._objects, changes)


def _nnx() -> Any:
    return sys.modules.get("flax.nnx")


def is_nnx(value: object, kind: str) -> bool:
    """Whether this is an instance of the NNX class with that name."""
    return _nnx() is not None and isinstance(value, getattr(_nnx(), kind))


def is_object(value: object) -> bool:
    """Whether this is an NNX module, optimizer or the like."""
    return is_nnx(value, "Pytree")


def _is_mutable(value: object) -> bool:
    return is_object(value) or is_nnx(value, "Variable")


def _has_objects(tree: Any) -> bool:
    return any(map(is_object, jax.tree.leaves(tree, is_leaf=is_object)))


def _variables(objects: dict[str, Any]) -> list[tuple[Any, Any]]:
    return list(_nnx().to_flat_state(_nnx().state(objects))) if objects else []
