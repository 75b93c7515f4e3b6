"""A load from start to end: matching, agreeing that it fits, verifying, reading, and handing values over.

Nothing changes until every rank has verified all that it will read. Objects then get their state first, since
they may refuse it. The tensors of models and optimizers come last, because large ones cannot be put back.
"""

import contextlib
import gc
import signal
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from distcore.backend.checkpoints import Cell
from distcore.checkpoint.state import sources
from distcore.checkpoint.state.optimizers import OptimizerMatch
from distcore.checkpoint.state.places import Place
from distcore.checkpoint.state.saved import Part
from distcore.checkpoint.state.saving import digest
from distcore.checkpoint.state.sources import Source
from distcore.checkpoint.state.targets import Targets
from distcore.checkpoint.state.undo import Undo, backup, mark_loaded
from distcore.checkpoint.state.walk import Item, Walk
from distcore.checkpoint.store import CheckpointGroup, values
from distcore.checkpoint.store.problems import OverwriteError
from distcore.errors import ArgumentError, CheckpointError, CommunicationError

_Written = list[tuple[Item, Any]]
"""Tensors that have been overwritten in place, each with the value for its `Cell.put`."""

_RETRY_SECONDS = (0.1, 1.0, 10.0)
_PARTLY = "The state may be partly loaded, and cannot be saved. Load a checkpoint into it before you use it."
_IN_FULL = "This rank's state was loaded in full before this."


def load(group: CheckpointGroup, targets: Targets) -> Any:
    """Load a state. Every rank calls this, and an error on one is raised on all."""
    if group.world_size > 1:
        mine = group.together(lambda: _generators(targets.walk))
        first = group.ask_first(lambda: mine)
        targets.drawn_apart = {name for name in mine if mine[name] != first.get(name)}
    undo, note = Undo(), None
    try:
        undo.keeps_all = group.combine(lambda: _plan(targets, undo), lambda ranks: all(ranks.values()))
        backups = group.together(lambda: _prepare(targets, undo))
        with contextlib.ExitStack() as scope:
            if is_early := not undo.keeps(targets.in_objects):  # The first read leaves no way back.
                scope.enter_context(_deferred_interruptions())
            written = group.together(lambda: _fill(targets, undo, last=False))
            group.together(lambda: _assign(targets, written, undo, backups))
            if not is_early:
                scope.enter_context(_deferred_interruptions())
            note = None if undo.keeps_all else _PARTLY
            failure = _overwrite(group, targets, undo)
            result, note = targets.walk.result(), _IN_FULL
            mark_loaded(item for item, _ in (*targets.reads, *targets.assignments))
        if failure is not None:
            raise failure
        return result
    except BaseException as error:
        if note != _IN_FULL and not undo.run():
            note = _PARTLY
        if note is not None:
            error.add_note(note)
        raise
    finally:
        undo.close()


def _overwrite(group: CheckpointGroup, targets: Targets, undo: Undo) -> CommunicationError | None:
    """Load the last tensors. If a rank has gone and there is no way back, finish and return that error."""
    written: _Written = []
    steps = [lambda: written.extend(_fill(targets, undo, last=True)), lambda: _settle(targets, written)]

    def advance() -> None:
        steps[0]()
        del steps[0]

    try:
        while left := len(steps):
            group.together(advance)
    except CommunicationError as error:
        if undo.keeps_all or len(steps) == left:
            raise
        while steps:
            advance()
        return error
    return None


@contextlib.contextmanager
def _deferred_interruptions() -> Iterator[None]:
    """Put off Ctrl-C, and NumPy's complaints about casts, to the end. A second Ctrl-C acts at once."""
    handler, received, faults = signal.getsignal(signal.SIGINT), [], set()

    def note(number: int, frame: object) -> None:
        received.append(signal.signal(number, handler))

    if can_defer := callable(handler) and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGINT, note)
    try:
        with np.errstate(all="call", under="ignore", call=lambda fault, _: faults.add(fault)):
            yield
    finally:
        if can_defer:
            signal.signal(signal.SIGINT, handler)
    if received:
        signal.raise_signal(signal.SIGINT)
    for fault in sorted(faults):
        warnings.warn(f"{fault} encountered in a cast during the load", RuntimeWarning, stacklevel=1)


def _generators(walk: Walk) -> dict[str, str]:
    found = {}
    for name, item in walk.items.items():
        if item.node.random and not isinstance(item.node, Cell):
            found[name] = digest(values.encode(item.node.get(), lambda *_: None))
        elif item.node.random and walk.place(item).tiling is None:
            with contextlib.suppress(ArgumentError):  # An outline of a tensor has no state to keep.
                found[name] = walk.place(item).fingerprint()
    return found


def _plan(targets: Targets, undo: Undo) -> bool:
    """Match the target with the checkpoint, and return whether this rank could undo all of the load."""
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
    sizes = {item: walk.place(item).nbytes for item, _ in targets.reads if item.node.is_mutable}
    may_fail = any(item.node.may_fail for item, _ in targets.assignments)
    return undo.reserve(sizes, sizes if may_fail else targets.in_objects)


def _find(targets: Targets, item: Item) -> list[Part]:
    saved = targets.saved
    parts = saved.find(item, targets.walk.items)
    if not saved.is_native and item.node.local and saved.summary.framework is not None:
        saved.used.update(part.entry for part in parts)
        return []
    return parts


def _prepare(targets: Targets, undo: Undo) -> dict[Item, Callable[[], Any]]:
    """Verify the data that this rank needs, which also downloads it, and back up the objects' state."""
    place = targets.walk.place
    objects = [item for item, _ in targets.assignments if not item.is_bare]
    if not undo.keeps_all:
        targets.saved.reader.keep_downloads()
    sources.check((source, box) for item, source in targets.reads for box in place(item).boxes)
    # Generators come first, since asking a loader for its state may draw from them.
    return {item: backup(item.node) for item in sorted(objects, key=lambda item: not item.node.random)}


def _fill(targets: Targets, undo: Undo, last: bool) -> _Written:
    """Read the tensors that are overwritten last, or the others: new ones, and those in an object's state."""
    written, pauses = [], () if undo.keeps_all else _RETRY_SECONDS
    for item, source in targets.reads:
        if last == (item.node.is_mutable and item not in targets.in_objects):
            undo.keep_tensor(item, place := targets.walk.place(item))
            if item.node.in_place:
                written.append((item, _read(place, source, pauses)))
            else:  # A new tensor takes its place at once, so that the old one can be freed.
                item.result = item.node.put(_read(place, source, pauses))
    return written


def _read(place: Place, source: Source, pauses: Sequence[float]) -> Any:
    """Fill a tensor with what has been verified. After a failure, try again after each pause."""
    for pause in pauses:
        with contextlib.suppress(CheckpointError, MemoryError):
            return place.fill(source)
        gc.collect()
        time.sleep(pause)
    try:
        return place.fill(source)
    except CheckpointError as error:
        raise OverwriteError(f"Reading failed after the checkpoint had been verified. {error}") from error


def _assign(targets: Targets, written: _Written, undo: Undo, backups: dict[Item, Callable[[], Any]]) -> None:
    """Give the objects their state."""
    _hand_over(written)
    for item, make in targets.assignments:
        value = make()
        if item in backups:
            undo.add(backups[item], item)
        item.result = item.node.put(value)


def _settle(targets: Targets, written: _Written) -> None:
    _hand_over(written)
    for settle in targets.walk.settlers:
        settle()


def _hand_over(written: _Written) -> None:
    """This may communicate, so all ranks must have finished reading."""
    for item, value in written:
        item.result = item.node.put(value)
