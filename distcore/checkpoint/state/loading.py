"""A load from start to end: matching, agreeing that it fits, reading, and handing the values over."""

import contextlib
from collections.abc import Sequence
from typing import Any

from distcore.backend.checkpoints import Cell, Checkpoints
from distcore.checkpoint.state import values
from distcore.checkpoint.state.optimizers import OptimizerMatch
from distcore.checkpoint.state.report import Report
from distcore.checkpoint.state.saved import Part, Saved
from distcore.checkpoint.state.saving import digest
from distcore.checkpoint.state.targets import Options, Targets
from distcore.checkpoint.state.walk import Item, Walk
from distcore.checkpoint.store import Team
from distcore.checkpoint.store.problems import DamagedError
from distcore.errors import ArgumentError


def load(
    team: Team, framework: Checkpoints, saved: Saved, like: Any, report: Report, options: Options
) -> Any:
    """Load a state. Every rank calls this, and an error on one is raised on all."""
    walk = team.together(lambda: Walk(framework, like))
    targets = Targets(team, walk, saved, report, options)
    if team.world_size > 1:
        mine = team.together(lambda: _generators(walk))
        first = team.exchange(mine if team.rank == 0 else None)[0]
        targets.drawn_apart = {name for name in mine if mine[name] != first.get(name)}
    team.together(lambda: _plan(targets))
    written = team.together(lambda: _read(targets))
    return team.together(lambda: _hand_over(targets, written))


def _generators(walk: Walk) -> dict[str, str]:
    found = {}
    for name, item in walk.items.items():
        if item.node.random and not isinstance(item.node, Cell):
            found[name] = digest(values.encode(item.node.get(), lambda *_: None))
        elif item.node.random and walk.place(item).tiling is None:
            with contextlib.suppress(ArgumentError):  # An outline of a tensor has no state to keep.
                found[name] = walk.place(item).fingerprint()
    return found


def _plan(targets: Targets) -> None:
    walk, saved = targets.walk, targets.saved
    matches: dict[Item, Sequence[Part]] = {}
    for item in walk.items.values():
        if not isinstance(item.node, Cell):
            targets.add_value(item)
        elif item not in matches:
            tied = {each: _find(targets, each) for each in walk.tied.get(item.node.identity, [item])}
            targets.add_tensor(tied)
            matches |= tied
    for name, optimizer in walk.optimizers.items():
        OptimizerMatch(targets, name, optimizer, matches).plan()
    for entry in saved.unused():
        if saved.reader.values.get(entry.key, ...) not in (None, {}):
            targets.report.extra(entry.name)
    targets.report.check(saved.reader.path)


def _find(targets: Targets, item: Item) -> list[Part]:
    saved = targets.saved
    parts = saved.find(item, targets.walk.items)
    if not saved.is_native and item.node.local and saved.summary.framework is not None:
        saved.used.update(part.entry for part in parts)
        return []
    return parts


def _read(targets: Targets) -> list[tuple[Item, Any]]:
    """New tensors take their places at once, so that the old ones can go. Return those written in place."""
    written = []
    for item, source in targets.reads:
        try:
            value = targets.walk.place(item).fill(source)
        except DamagedError as error:
            raise DamagedError(f"{error} The state may be partly loaded: load another into it.") from None
        if item.node.in_place:
            written.append((item, value))
        else:
            item.result = item.node.put(value)
    return written


def _hand_over(targets: Targets, written: list[tuple[Item, Any]]) -> Any:
    for item, value in written:
        item.result = item.node.put(value)
    for item, make in targets.assignments:
        item.result = item.node.put(make())
    return targets.walk.result()
