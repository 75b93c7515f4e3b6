"""Walking through pytrees and Flax NNX objects by path."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax

from distcore import ArgumentError
from distcore.sharding import Tiled
from distcore.tensors.nest import MAX_DEPTH
from distcore_jax.models.structure import is_array, is_nnx, is_object

Path = tuple[str, ...]


class Entry(NamedTuple):
    """A leaf and one path to it. A `Tiled`, an NNX variable and an Optax transformation are leaves."""

    path: Path
    leaf: Any
    owners: tuple[Any, ...]
    """The containers on the way, outermost first."""

    @property
    def value(self) -> Any:
        """The leaf, or what it holds if it is a variable."""
        return self.leaf.get_raw_value() if is_variable(self.leaf) else self.leaf

    @property
    def is_bare_attribute(self) -> bool:
        """Whether it is in an NNX object but in no variable. Layers read it as it is, so it stays whole."""
        return not is_variable(self.leaf) and any(map(is_object, self.owners))


def is_variable(value: object) -> bool:
    """Whether this is an NNX variable."""
    return is_nnx(value, "Variable")


def is_tensor(value: object) -> bool:
    """Whether this is an array, a `Tiled`, or the description of an array."""
    return is_array(value) or isinstance(value, Tiled | jax.ShapeDtypeStruct)


def is_transformation(value: Any) -> bool:
    """Whether this acts as an Optax transformation."""
    if is_variable(value) or is_object(value) or isinstance(value, type):
        return False
    acts = callable(getattr(value, "init", None)) and callable(getattr(value, "update", None))
    return acts and not any(map(is_tensor, jax.tree.leaves(value)))


def entries(tree: Any) -> list[Entry]:
    """Return an entry for each path to a leaf, so a tied variable has several."""
    found: list[Entry] = []

    def note(entry: Entry) -> Any:
        found.append(entry)
        return entry.leaf

    replace(tree, note)
    return found


def replace(node: Any, function: Callable[[Entry], Any], path: Path = (), owners: Any = ()) -> Any:
    """Replace each leaf by what the function gives for it. NNX objects are updated in place."""
    if len(owners) > MAX_DEPTH:
        raise ArgumentError(f"The model is more than {MAX_DEPTH} levels deep. Flatten it.")
    if any(node is owner for owner in owners):
        return node
    if is_object(node):
        # Lists keep their items under their positions, which must not sort as text.
        for name in sorted(vars(node), key=lambda name: str(name).zfill(9 * str(name).isdigit())):
            old = vars(node)[name]
            if (new := replace(old, function, (*path, str(name)), (*owners, node))) is not old:
                setattr(node, name, new)
        return node
    if not (is_tensor(node) or is_variable(node) or is_transformation(node)):
        if opened := open_node(node):
            children, structure = opened
            new = [
                replace(old, function, path if is_box(node) else (*path, *_names(key)), (*owners, node))
                for key, old in children
            ]
            same = all(mine is old for mine, (_, old) in zip(new, children, strict=True))
            return node if same else structure.unflatten(new)
        if any(map(is_object, owners)):  # NNX takes such an attribute for a part of the program.
            return node
    return function(Entry(path, node, owners))


def open_node(node: Any) -> tuple[list[tuple[Any, Any]], Any] | None:
    """Return a pytree's own children with their keys, and its structure. A leaf has none."""
    children, structure = jax.tree.flatten_with_path(node, is_leaf=lambda child: child is not node)
    return None if len(children) == 1 and children[0][1] is node else (children, structure)


def map_tensors(function: Callable[[Path, Any], Any], tree: Any) -> Any:
    """Return a copy of a pytree with a function applied to its arrays and `Tiled`s, outside NNX objects."""

    def is_whole(node: Any) -> bool:
        return isinstance(node, Tiled) or is_object(node)

    def visit(keys: Sequence[Any], node: Any) -> Any:
        return jax.tree.map(
            lambda x: function(_names(keys), x) if is_tensor(x) else x, node, is_leaf=is_whole
        )

    return jax.tree.map_with_path(visit, tree, is_leaf=lambda node: is_whole(node) or is_box(node))


def is_box(node: Any) -> bool:
    """Whether this only adds metadata to a tensor, as NNX variables and Linen's `Partitioned` do."""
    return is_variable(node) or hasattr(type(node), "unbox")


def _names(keys: Sequence[Any]) -> Path:
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in keys)
