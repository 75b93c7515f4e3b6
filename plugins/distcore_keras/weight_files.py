"""The names in Keras's weight files, which go by the attributes, classes and order of a model's layers."""

import collections
import re
from collections.abc import Iterator, Mapping
from typing import Any

import keras

from distcore.checkpoint.translators import Origin, Source, Translator
from distcore_keras import _private
from distcore_keras.parameters import Structure

_OPTIMIZER = re.compile(r"(.*\.)?optimizer\.(inner_optimizer\.)?vars\.[0-9]+")


class KerasWeights(Translator):
    """Finds each variable where `load_weights` would."""

    def __init__(self, model: keras.Layer, structure: Structure) -> None:
        self._model, self._structure = model, structure

    def from_files(self, tensors: Mapping[str, Source], origin: Origin) -> Mapping[str, Source]:
        if origin.format != "Keras":
            return tensors
        paths = {id(route[-1].node): route[-1].path for route in self._structure.routes(self._model)[::-1]}
        names: dict[str, str | None] = {}
        for prefix, saveable in _saveables("", self._model, set()):
            if isinstance(saveable, keras.Layer):
                own: dict[str, Any] = {}
                saveable.save_own_variables(own)
                names |= {_join(prefix, "vars", k): paths[id(x)] for k, x in own.items() if id(x) in paths}
            else:  # The state of an optimizer or a metric is no weight.
                names |= dict.fromkeys(key for key in tensors if key.startswith(f"{prefix}.vars."))
        renamed = {key: names.get(key, None if _OPTIMIZER.fullmatch(key) else key) for key in tensors}
        return {name: tensors[key] for key, name in renamed.items() if name is not None}


def _saveables(path: str, node: Any, seen: set[int]) -> Iterator[tuple[str, Any]]:
    """Yield each layer, optimizer and metric under the first path that leads to it."""
    if id(node) in seen:
        return
    seen.add(id(node))
    yield path, node
    for name, child in _private.saved_attributes(node):
        if isinstance(child, _private.Saveable):
            yield from _saveables(_join(path, name), child, seen)
        elif isinstance(child, list | dict | tuple):
            yield from _members(_join(path, name), child, seen, set())


def _members(path: str, container: Any, seen: set[int], opened: set[int]) -> Iterator[tuple[str, Any]]:
    """The members of a container go by their classes, with a number from the second of each on."""
    if id(container) in opened:
        return
    opened.add(id(container))
    counts: collections.Counter[str] = collections.Counter()
    for member in list(container.values()) if isinstance(container, dict) else container:
        is_saveable = isinstance(member, _private.Saveable)
        if is_saveable or isinstance(member, list | dict | tuple):
            kind = _private.snake_case(type(member).__name__) if is_saveable else "container"
            name = _join(path, f"{kind}_{counts[kind]}" if counts[kind] else kind)
            counts[kind] += 1
            yield from _saveables(name, member, seen) if is_saveable else _members(name, member, seen, opened)


def _join(*parts: object) -> str:
    return ".".join(filter(None, map(str, parts)))
