"""What a checkpoint has, under the names by which a target may ask for it."""

from collections import defaultdict
from collections.abc import Callable, Collection
from typing import NamedTuple

import attrs

from distcore.checkpoint.state import names
from distcore.checkpoint.state.meaning import Meaning, StateSummary
from distcore.checkpoint.state.walk import Item
from distcore.checkpoint.store import Reader


@attrs.frozen(eq=False)
class Entry:
    """One key of a checkpoint."""

    key: str
    name: str
    """After renaming."""
    root: str
    """The same for all keys of a tied tensor."""
    meaning: Meaning


class Part(NamedTuple):
    """A saved tensor, or one of the three that it stacks."""

    entry: Entry
    name: str
    third: int | None = None


class Saved:
    """An index of a checkpoint, which notes what has been asked for."""

    def __init__(self, reader: Reader, rename: Callable[[str], str | None], backend: str) -> None:
        self.reader = reader
        self.rename, self.backend = rename, backend
        self.summary = StateSummary.of(reader)
        self.is_native = self.summary.framework == backend
        """Whether the same framework saved it."""
        self.by_name: dict[str, Entry] = {}
        self.used: set[Entry] = set()
        self._by_position: dict[str, list[Part]] = defaultdict(list)
        self._by_neutral: dict[str, list[Part]] = defaultdict(list)
        keys = (*reader.tensors, *reader.values, *reader.per_rank)
        meanings = {key: self.summary.meaning(reader, key) for key in keys}
        inner = {key: meaning for key, meaning in meanings.items() if meaning.within is not None}
        self.by_key = {key: Entry(key, key, reader.aliases.get(key, key), x) for key, x in inner.items()}
        for name, key in names.renamed((key for key in meanings if key not in inner), rename).items():
            self._add(Entry(key, name, reader.aliases.get(key, key), meanings[key]))

    def find(self, item: Item, claimed: Collection[str]) -> list[Part]:
        """Return the one tensor that a cell is loaded from, or the three that it stacks, or nothing.

        `claimed` has the target's names, whose namesakes no other cell may take.
        """
        position = item.position and names.neutral(item.position)
        if position and len(found := self._by_position.get(position, [])) == 1:
            return found
        entry = self.by_name.get(item.name)
        # Numbers that a framework has given to layers say nothing when both sides have positions.
        if entry is not None and not (position and entry.meaning.position):
            return [Part(entry, entry.name)]
        for name in filter(None, (item.name, item.position)):
            for wanted in ([name], names.stacked_in(name)):
                parts = [self._alike(item, each, claimed) for each in wanted]
                if parts and all(parts):
                    return [part for part in parts if part]
        return []

    def unused(self) -> list[Entry]:
        """Return what nothing has asked for, but not the further names of a model's tied weights."""
        roots = {entry.root for entry in self.used}
        return [
            entry
            for entry in self.by_name.values()
            if entry not in self.used
            and not (entry.meaning.model and entry.root in roots)
            and (self.is_native or not entry.meaning.local)
        ]

    def _add(self, entry: Entry) -> None:
        self.by_key[entry.key] = self.by_name[entry.name] = entry
        if entry.meaning.optimizer is None and entry.key not in self.reader.values:
            position = entry.meaning.position and self.rename(entry.meaning.position)
            for index, name in (self._by_neutral, entry.name), (self._by_position, position):
                if name:
                    index[names.neutral(name)].append(Part(entry, entry.name))
                    for third, part in enumerate(names.stacked_in(name)):
                        index[names.neutral(part)].append(Part(entry, part, third))

    def _alike(self, item: Item, name: str, claimed: Collection[str]) -> Part | None:
        """Spellings are translated between frameworks, and between a model and a nest of tensors."""
        for index in self._by_neutral, self._by_position:
            found = [
                part
                for part in index.get(names.neutral(name), ())
                if part.entry.name not in claimed
                and not (self.is_native and part.entry.meaning.model == item.in_model)
            ]
            if len(found) == 1:
                return found[0]
        return None
