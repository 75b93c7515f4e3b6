"""A load from start to end: matching, agreeing that it fits, verifying, reading, and handing values over.

Nothing changes until every rank has verified all that it will read. What fails after that is undone.
"""

import contextlib
from collections.abc import Callable
from typing import Any

from distcore.backend.checkpoints import Cell
from distcore.checkpoint.state import sources, values
from distcore.checkpoint.state.optimizers import OptimizerMatch
from distcore.checkpoint.state.report import Report
from distcore.checkpoint.state.saved import Part, Saved
from distcore.checkpoint.state.saving import digest
from distcore.checkpoint.state.targets import Options, Targets
from distcore.checkpoint.state.undo import Undo, backup
from distcore.checkpoint.state.walk import Item, Walk
from distcore.checkpoint.store import CheckpointGroup
from distcore.errors import ArgumentError

_Backups = dict[Item, Callable[[], Any]]


def load(group: CheckpointGroup, saved: Saved, walk: Walk, report: Report, options: Options) -> Any:
    """Load a state. Every rank calls this, and an error on one is raised on all."""
    targets = Targets(group, walk, saved, report, options)
    if group.world_size > 1:
        mine = group.together(lambda: _generators(walk))
        first = group.exchange(mine if group.rank == 0 else None)[0]
        targets.drawn_apart = {name for name in mine if mine[name] != first.get(name)}
    undo = Undo()
    try:
        group.together(lambda: _plan(targets, undo))
        group.together(lambda: _verify(targets))
        written, backups = group.together(lambda: _read(targets, undo))
        group.together(lambda: _hand_over(targets, undo, written, backups))
        return walk.result()
    except BaseException as error:
        undo.run()
        if not undo.is_complete:
            error.add_note("The state may be partly loaded. Load a checkpoint into it before you use it.")
        raise
    finally:
        undo.close()


def _generators(walk: Walk) -> dict[str, str]:
    found = {}
    for name, item in walk.items.items():
        if item.node.random and not isinstance(item.node, Cell):
            found[name] = digest(values.encode(item.node.get(), lambda *_: None))
        elif item.node.random and walk.place(item).tiling is None:
            with contextlib.suppress(ArgumentError):  # An outline of a tensor has no state to keep.
                found[name] = walk.place(item).fingerprint()
    return found


def _plan(targets: Targets, undo: Undo) -> None:
    walk, saved = targets.walk, targets.saved
    matches = {item: _find(targets, item) for item in walk.items.values() if isinstance(item.node, Cell)}
    targets.compare_layouts(matches)
    for item in walk.items.values():
        if item not in matches:
            targets.add_value(item)
        elif (tied := walk.tied.get(item.node.identity, [item]))[0] is item:
            targets.add_tensor({each: matches[each] for each in tied})
    for name, optimizer in walk.optimizers.items():
        undo.add(optimizer.backup())
        OptimizerMatch(targets, name, optimizer, matches).plan()
    for entry in saved.unused():
        if saved.reader.values.get(entry.key, ...) not in (None, {}, (), []):
            targets.report.extra(entry.name)
    targets.report.check(saved.reader.path)


def _find(targets: Targets, item: Item) -> list[Part]:
    saved = targets.saved
    parts = saved.find(item, targets.walk.items)
    if not saved.is_native and item.node.local and saved.summary.framework is not None:
        saved.used.update(part.entry for part in parts)
        return []
    return parts


def _verify(targets: Targets) -> None:
    """Check all the data that this rank needs. From an object store, that also downloads it."""
    sources.check((source, box) for item, source in targets.reads for box in targets.walk.place(item).boxes)


def _read(targets: Targets, undo: Undo) -> tuple[list[tuple[Item, Any]], _Backups]:
    """New tensors take their places at once, so that the old ones can go. Return those written in place."""
    # Generators come first, since asking a loader for its state may draw from them.
    objects = [item for item, _ in targets.assignments if not item.is_bare]
    backups = {item: backup(item.node) for item in sorted(objects, key=lambda item: not item.node.random)}
    places = [targets.walk.place(item) for item, _ in targets.reads if item.node.is_mutable]
    undo.reserve(sum(place.nbytes for place in places), any(item.node.may_fail for item in objects))
    written = []
    for item, source in targets.reads:
        undo.keep_tensor(item, place := targets.walk.place(item))
        if item.node.in_place:
            written.append((item, place.fill(source)))
        else:
            item.result = item.node.put(place.fill(source))
    return written, backups


def _hand_over(targets: Targets, undo: Undo, written: list[tuple[Item, Any]], backups: _Backups) -> None:
    for item, value in written:
        item.result = item.node.put(value)
    for item, make in targets.assignments:
        value = make()
        if item in backups:
            undo.add(backups[item])
        item.result = item.node.put(value)
    for settle in targets.walk.settlers:
        settle()
