"""Matching an optimizer's state with a saved one. A slot follows its parameter through every conversion."""

import functools
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence

import numpy as np

from distcore.backend.checkpoints import Cell, OptimizerState, Past, Slot
from distcore.checkpoint.state import sources
from distcore.checkpoint.state.conversion import Misfit
from distcore.checkpoint.state.meaning import OptimizerRecord
from distcore.checkpoint.state.saved import Entry, Part
from distcore.checkpoint.state.sources import Source
from distcore.checkpoint.state.targets import Targets
from distcore.checkpoint.state.walk import Item
from distcore.checkpoint.store import DTYPES
from distcore.checkpoint.store.values import join

_MOMENTS = {"Adam": {"first", "second"}, "AdamW": {"first", "second"}, "SGD": {"momentum"}}
"""What optimizers keep, for one that was saved before its first step."""


class OptimizerMatch:
    """One optimizer of a target, and the saved one of its name."""

    def __init__(
        self, targets: Targets, name: str, optimizer: OptimizerState, matches: Mapping[Item, Sequence[Part]]
    ) -> None:
        """`matches` says what each of the target's other tensors is loaded from."""
        self._targets, self._name, self._optimizer, self._matches = targets, name, optimizer, matches
        self._saved = saved = targets.saved
        key = next((key for key in saved.summary.optimizers if saved.rename(key) == name), None)
        self._key = key or ""
        self._record = OptimizerRecord("", ()) if key is None else saved.summary.optimizers[key]
        self._same_kind = saved.is_native and self._record.kind == optimizer.kind
        self._entries = [e for e in saved.by_name.values() if key is not None and e.meaning.optimizer == key]
        self._slots: dict[int | None, list[Entry]] = defaultdict(list)
        for entry in self._entries:
            if entry.meaning.slot is not None and entry.key not in saved.reader.values:
                self._slots[entry.meaning.parameter].append(entry)
        self._numbers = {
            entry.root: number
            for number, keys in enumerate(self._record.parameters)
            for entry in filter(None, map(saved.by_key.get, keys))
        }
        """The saved optimizer's parameters, by their keys."""
        self._parameters: Mapping[int | str, list[Item]] = {}

    def plan(self) -> None:
        """Add the optimizer's state to the load."""
        targets, walk, optimizer = self._targets, self._targets.walk, self._optimizer
        if not self._record.kind and not any(n.startswith(f"{self._name}.") for n in self._saved.by_name):
            return targets.report.missing(self._name)
        if self._same_kind and "" != optimizer.rule != self._record.rule != "":
            self._saved.used.update(self._entries)
            return targets.report.misfit(
                self._name, f"is the state of {optimizer.rule}, and was saved by {self._record.rule:.100}"
            )
        self._parameters = walk.parameters(optimizer, ())
        optimizer.prepare(Past(self._same_kind, self._trained(), self._past_slots, self._number))
        slots = optimizer.slots()
        self._parameters = walk.parameters(optimizer, slots)
        for slot in filter(self._has_parameter, slots):
            item = walk.slot_item(self._name, slot, self._parameters)
            find = self._count if slot.moment == "steps" else self._moment
            with targets.reporting(item):
                if (source := find(slot, item)) is not None:
                    targets.reads.append((item, source))
        settings = self._match_groups() if self._same_kind else {}
        for key, node in optimizer.others().items() if self._same_kind or not self._record.kind else ():
            item = Item(join(self._name, key), node)
            if key in settings:
                if settings[key] is not None:
                    targets.add_value(item, settings[key])
            elif isinstance(node, Cell):
                entry = self._saved.by_name.get(item.name)
                targets.add_tensor({item: [Part(entry, item.name)] if entry else []})
            else:
                targets.add_value(item)
        self._excuse()

    def _match_groups(self) -> dict[str, Entry | None]:
        """Return the saved settings for each group. One whose parameters are all new keeps its own."""
        report, spans = self._targets.report, self._optimizer.groups()
        mine = {key: {n for n in map(self._number, span) if n is not None} for key, span in spans.items()}
        theirs = self._saved_groups(mine)
        entries = {key: self._saved.by_key.get(join(self._key, key)) for key in theirs}
        self._saved.used.update(filter(None, entries.values()))
        found: dict[str, Entry | None] = dict.fromkeys(mine)
        has_moved = bool(self._record.groups) and len(theirs) != len(mine)
        for key, numbers in mine.items():
            origins = [each for each, span in theirs.items() if any(number in span for number in numbers)]
            if not spans[key] and key in theirs and not theirs[key]:  # Empty groups go by name.
                origins = [key]
            if not origins:
                continue
            has_moved |= origins != [key]
            if not all(entries[each] for each in origins):
                report.missing(join(self._name, key))
            elif origins[1:] and not self._are_equal([join(self._key, each) for each in origins]):
                problem = "has parameters that were saved in groups with different settings"
                report.misfit(join(self._name, key), f"{problem}; group them as they were")
            else:
                found[key] = entries[origins[0]]
        for item, _ in self._targets.assignments if has_moved else ():
            if self._optimizer.is_scheduled_by(item.owner):
                problem = f"goes by the order of the groups of {self._name!r}, which has changed"
                report.misfit(item.name, f"{problem}; list them as they were")
        return found

    def _saved_groups(self, mine: Mapping[str, set[int]]) -> dict[str, range]:
        """Return the positions of each saved group's parameters, given those of the target's groups."""
        if self._record.groups:
            return {key: range(*ends) for key, ends in self._record.groups.items()}
        # The first release did not record them. Its groups are taken to be the target's, in the saved order.
        ordered = sorted(mine.values(), key=min) if all(mine.values()) else list(mine.values())
        spans = [range(min(each), max(each) + 1) if each else range(0) for each in ordered]
        return dict(zip(mine, spans, strict=True))

    def _are_equal(self, keys: Sequence[str]) -> bool:
        """Whether some saved values are the same on all ranks, hold no tensors, and are equal."""
        saved = self._saved
        if any(entry.meaning.within in keys for entry in saved.by_key.values()):
            return False
        return len({repr(saved.reader.values.get(key, key)) for key in keys}) == 1

    def _has_parameter(self, slot: Slot) -> bool:
        """A parameter that the checkpoint lacks is reported by itself, and its slots stay as they are."""
        items = [] if slot.parameter is None else self._parameters[slot.parameter]
        is_lacking = bool(items) and not any(self._matches.get(item) for item in items)
        return not is_lacking or self._number(slot.parameter) is not None

    def _excuse(self) -> None:
        """Counters, settings and the slots of a parameter that is left out, or elsewhere, are not extra."""
        used = {entry.key for entry in self._saved.used}
        left_out = {n for n, keys in enumerate(self._record.parameters) if keys and used.isdisjoint(keys)}
        positions = range(len(self._optimizer.parameters()) if self._optimizer.partitioned else 0)
        elsewhere = {self._number(each) for each in positions if not self._optimizer.holds(each)} - {None}
        for entry in self._entries:
            is_setting = entry.meaning.local and not self._same_kind
            is_orphan = bool(self._matches) and entry.meaning.parameter in left_out
            is_elsewhere = entry.meaning.parameter in elsewhere
            if is_setting or is_orphan or is_elsewhere or entry.meaning.moment == "steps":
                self._saved.used.add(entry)

    def _trained(self) -> list[Hashable]:
        matched = {item.node.identity for item, parts in self._matches.items() if parts}
        numbered = {}
        for item, parts in self._matches.items():
            if parts and parts[0].entry.root in self._numbers:
                numbered[item.node.identity] = self._numbers[parts[0].entry.root]
            elif self._numbers and item.node.identity not in matched:
                numbered[item.node.identity] = len(self._record.parameters)
        numbered.pop(None, None)
        return sorted(numbered, key=numbered.__getitem__) if self._saved.is_native else list(numbered)

    def _origin(self, parameter: int | str | None) -> tuple[Item | None, Sequence[Part]]:
        """Return the name under which a parameter was matched with one that the saved optimizer trained."""
        for item in () if parameter is None else self._parameters[parameter]:
            parts = self._matches.get(item, ())
            if parts and all(part.entry.root in self._numbers for part in parts):
                return item, parts
        return None, ()

    def _number(self, parameter: int | str | None) -> int | None:
        """Return a parameter's position in the saved optimizer. Without a model, it is the same as here."""
        if parts := self._origin(parameter)[1]:
            return self._numbers[parts[0].entry.root]
        if isinstance(parameter, int) and self._same_kind and parameter < len(self._record.parameters):
            return None if self._parameters[parameter] and self._record.parameters[parameter] else parameter
        return None

    def _past_slots(self, parameter: int) -> dict[str, tuple[tuple[int, ...] | None, str]]:
        number, parts = self._number(parameter), self._origin(parameter)[1]
        tensors = self._saved.reader.tensors
        owner = tensors.get(parts[0].entry.key) if parts else None
        found = {}
        for entry in () if number is None else self._slots[number]:
            info = tensors.get(entry.key) or np.asarray(self._saved.reader.read_rank(entry.key, 0))
            is_alike = entry.meaning.moment not in (None, "steps") or (owner and owner.shape == info.shape)
            found[entry.meaning.slot or ""] = (None if is_alike else info.shape, str(info.dtype))
        return found

    def _entry(self, slot: Slot, number: int | None) -> Entry | None:
        entries = self._slots[number]
        same = [e for e in entries if self._same_kind and e.meaning.slot == slot.name]
        alike = same or [e for e in entries if slot.moment and e.meaning.moment == slot.moment]
        return alike[0] if len(alike) == 1 else None

    def _moment(self, slot: Slot, item: Item) -> Source | None:
        targets = self._targets
        like, parts = self._origin(slot.parameter)
        number = self._number(slot.parameter)
        if self._is_idle(number, slot.moment):
            return self._zeros(item)
        if like is not None and slot.moment:
            entries = {part.entry: self._entry(slot, self._numbers[part.entry.root]) for part in parts}
        else:
            entry = self._saved.by_name.get(item.name) if number is None else self._entry(slot, number)
            like, parts = item, [Part(entry, item.name)] if entry else []
            entries = {entry: entry} if entry else {}
        if not parts or not all(entries.values()):
            targets.report.missing(item.name)
            return None
        found = {owner: entry for owner, entry in entries.items() if entry}
        self._saved.used.update(found.values())
        return targets.fitted(item, parts, lambda owner: self._scaled(slot, item, found[owner]), like, True)

    def _scaled(self, slot: Slot, item: Item, entry: Entry) -> Source:
        source = self._targets.source(entry, item)
        if self._same_kind or (slot.scale is None and entry.meaning.scale == 1):
            return source
        if not entry.meaning.scale:
            raise Misfit("was saved multiplied by a learning rate of 0, from which it cannot be recovered")
        return sources.Scaled(source, (slot.scale(self._steps) if slot.scale else 1) / entry.meaning.scale)

    def _count(self, slot: Slot, item: Item) -> Source | None:
        """Frameworks count steps once, once for each transformation, or once for each parameter."""
        number = self._number(slot.parameter)
        if slot.parameter is not None and number is None and self._record.parameters:
            return None
        if self._same_kind and (entry := self._entry(slot, number)) and entry.meaning.slot == slot.name:
            return self._targets.source(entry, item)
        if not self._record.kind and (entry := self._saved.by_name.get(item.name)):
            return self._targets.source(entry, item)
        if self._steps is not None:
            return sources.InMemory(np.full(self._targets.walk.place(item).shape, self._steps))
        if self._is_idle(None, "first"):
            return self._zeros(item)
        if slot.schedules:  # The saved optimizer counted no steps.
            self._targets.report.missing(item.name)
        return None

    def _is_idle(self, number: int | None, moment: str | None) -> bool:
        """Whether the saved optimizer would have made this moment at the parameter's first update."""
        if not self._record.lazy or moment not in self._moments:
            return False
        return not self._has_slots if number is None else not self._slots[number]

    @functools.cached_property
    def _has_slots(self) -> bool:
        return any(entry.meaning.parameter is not None for entry in self._entries)

    @functools.cached_property
    def _moments(self) -> set[str]:
        found = {entry.meaning.moment for entry in self._entries if entry.meaning.moment}
        return found | _MOMENTS.get(self._record.kind, set())

    @functools.cached_property
    def _steps(self) -> int | None:
        counters = [entry for entry in self._entries if entry.meaning.moment == "steps"]
        counts = [sources.whole(self._targets.source(entry, Item(entry.name, None))) for entry in counters]
        return max((int(np.nan_to_num(count).max(initial=0)) for count in counts), default=None)

    def _zeros(self, item: Item) -> Source:
        place = self._targets.walk.place(item)
        return sources.InMemory(np.broadcast_to(np.zeros((), DTYPES[place.dtype]), place.shape))
