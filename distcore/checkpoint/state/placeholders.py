"""Loading a nest that holds tensors into a plain value of the target, such as None or an empty dict."""

import collections
import functools
from collections.abc import Callable, Collection
from typing import Any

from distcore.checkpoint.state import structure
from distcore.checkpoint.state.conversion import Misfit
from distcore.checkpoint.state.saved import Entry, Saved
from distcore.checkpoint.state.structure import Path
from distcore.checkpoint.state.walk import Item
from distcore.checkpoint.store.values import join

Maker = Callable[[], Any]
"""Gives a saved value, once the tensors in it have been read."""


class Placeholders:
    """Finds what was saved in the place of such a value. `leaf` plans to read a key, given its kind."""

    def __init__(self, saved: Saved, leaf: Callable[[Entry, Item, str], Maker]) -> None:
        self._saved, self._leaf = saved, leaf
        self._containers = saved.summary.containers

    def recorded(self, item: Item) -> tuple[Path, Any] | None:
        """Return the path and the node that the checkpoint has for an item, if it records them."""
        if (node := self._nodes.get(item.path)) is not None and self._saved.rename(item.name) == item.name:
            return item.path, node
        return self._by_name.get(item.name)

    def rebuilt(self, item: Item, path: Path, node: int) -> Maker | None:
        """Plan to rebuild a container, unless `rename` has changed its inside."""
        for below, each in structure.places(self._containers, node):
            entry = self._saved.by_key.get(join(*path, *below))
            if each in structure.LEAVES and (entry is None or entry.name != join(item.name, *below)):
                return None
        # The target's own defaultdict has a factory, whatever the saved one's was.
        is_filled = isinstance(item.owner, collections.defaultdict)
        is_filled &= self._containers[node].kind.startswith("defaultdict")
        return self._build(item, path, node, is_filled)

    def guessed(self, item: Item, siblings: Collection[str]) -> Maker | None:
        """Plan to make nested dicts from dotted names. It is all that other formats, and old saves, allow."""
        start = f"{item.name}." if item.name else ""
        entries = {
            entry.name.removeprefix(start): entry
            for entry in self._saved.by_name.values()
            if entry.name.startswith(start) and entry.meaning.optimizer is None and not entry.meaning.model
        }
        self._saved.used.update(entries.values())
        # In what PyTorch's optimizers give, "state" has the positions of the parameters as its keys.
        is_state = item.path[-1:] == ("state",) and join(*item.path[:-1], "param_groups") in siblings
        is_own = self._saved.summary.framework is not None and self._saved.reader.format == "distcore"
        for name in entries if is_own and not self._containers else ():
            if any(part.removeprefix("-").isdecimal() for part in name.split(".")[is_state:]):
                raise Misfit(
                    f"is a placeholder, and the checkpoint does not say whether the number in {name!r:.100} "
                    "was a position, an integer or a string; put containers of the saved kinds there"
                )
        makers = {name: self._leaf(entry, item, structure.TENSOR) for name, entry in entries.items()}

        def key_of(key: str) -> Any:
            return int(key) if is_state and key.isdecimal() else key

        return (lambda: structure.guessed({n: f() for n, f in makers.items()}, key_of)) if makers else None

    def _build(self, item: Item, path: Path, node: str | int, as_dict: bool = False) -> Maker:
        if isinstance(node, str):
            if node not in structure.LEAVES:
                raise self._unbuildable(path, node)
            return self._leaf(self._saved.by_key[join(*path)], item, node)
        container = self._containers[node]
        if (build := dict if as_dict else structure.builder(container)) is None:
            raise self._unbuildable(path, container.kind)
        pairs = zip(container.keys, container.children, strict=True)
        makers = [(key, self._build(item, (*path, str(key)), child)) for key, child in pairs]
        return lambda: build([(key, make()) for key, make in makers])

    def _unbuildable(self, path: Path, kind: str) -> Misfit:
        name = "defaultdict" if kind.startswith("defaultdict") else kind.partition(":")[2]
        return Misfit(
            f"is a placeholder, and {join(*path)!r:.200} was saved as a {name!r:.100}, which a load cannot "
            "make; put one there"
        )

    @functools.cached_property
    def _nodes(self) -> dict[Path, Any]:
        root = len(self._containers) - 1
        return dict(structure.places(self._containers, root)) if self._containers else {}

    @functools.cached_property
    def _by_name(self) -> dict[str | None, tuple[Path, Any]]:
        return {self._saved.rename(join(*path)): (path, node) for path, node in reversed(self._nodes.items())}
