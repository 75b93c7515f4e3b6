"""Learning, from a real call of a module, whether it treats each row alone.

A watched call runs on whole batches, and so is right whatever the module does. If nothing in it depended on
other rows, later calls of its kind run on this rank's rows as ordinary tensors, with no cost per operation.
"""

import collections
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from distcore_torch import _private
from distcore_torch.rows import counts, guards, history, objects, scalars
from distcore_torch.rows.calls import found_in
from distcore_torch.rows.generators import host_states
from distcore_torch.rows.ownership import Ownership
from distcore_torch.rows.scope import Watch, mixes_rows, now
from distcore_torch.rows.tensor import Rows, rows_in

_KINDS_OF_CALL = 64
"""How many a module remembers."""
_CHANGES = 3
"""A module whose settings change before so many calls in a row gets whole batches from then on."""


@dataclasses.dataclass
class RowWise:
    """What a watched call showed, for calls whose sizes lie between those of two that were watched."""

    settings: guards.Settings
    smallest: list[int]
    largest: list[int]
    batches: dict[objects.Path, Callable[[Any], Any]]
    """Where the call leaves batches, in its output and its arguments, and how to make each of its part."""
    numbers: scalars.Remembered
    changes: int = 0

    def covers(self, sizes: list[int]) -> bool:
        if sizes == self.smallest:
            return True
        return all(
            low <= size <= high for low, size, high in zip(self.smallest, sizes, self.largest, strict=True)
        )


class Verdicts:
    """One module's. None stands for a kind of call that needs whole batches."""

    def __init__(self) -> None:
        self._known: collections.OrderedDict[Any, RowWise | None] = collections.OrderedDict()

    def call(self, module: nn.Module, run: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Make a call, in the quickest of the ways that `run` offers that is known to be right."""
        sizes: list[int] = []
        with _private.unseen():
            key = module.training, torch.is_grad_enabled(), guards.describe((args, kwargs), sizes)
        known, changes = self._known.get(key), 0
        if known is not None:
            self._known.move_to_end(key)
            if not known.settings.hold():
                changes, known = known.changes + 1, None
            elif known.covers(sizes):
                known.changes = 0
                with known.settings.only_read():
                    output = run.on_own_rows(args, kwargs)
                run.group.operands.note_again(known.numbers)
                _show_to_outer_watch(known)
                return objects.replace((output, args, kwargs), known.batches, in_place=True)[0]
        elif key in self._known:
            mixes_rows()
            return run.on_whole_batches(args, kwargs, None)
        output, verdict = _watch(module, run, args, kwargs, sizes)
        if verdict is not None:
            verdict.changes = changes
            _show_to_outer_watch(verdict)
            if known is not None and _has_only_given_rows(verdict, args, kwargs):
                verdict.smallest = list(map(min, known.smallest, sizes))
                verdict.largest = list(map(max, known.largest, sizes))
                verdict.batches = known.batches | verdict.batches
                verdict.numbers = scalars.in_common(known.numbers, verdict.numbers)
        self._known[key] = verdict if changes < _CHANGES else None
        if len(self._known) > _KINDS_OF_CALL:
            self._known.popitem(last=False)
        if self._known[key] is None:
            mixes_rows()
        return output


def _watch(
    module: nn.Module, run: Any, args: Any, kwargs: Any, sizes: list[int]
) -> tuple[Any, RowWise | None]:
    batches = rows_in((args, kwargs))
    needs_whole = any(0 in rows.owners.counts or rows.numbers for rows in batches)
    if needs_whole or found_in((args, kwargs), counts.KINDS, []) or guards.is_hooked(module):
        return run.on_whole_batches(args, kwargs, None), None
    settings, streams, watch = guards.Settings(module), host_states(), Watch(module)
    watch.row_wise = not settings.is_opaque
    watch.has_positions = len(args) > 1 or kwargs.get("position_ids") is not None
    output = run.on_whole_batches(args, kwargs, watch)
    kept = [each for reference in watch.made if (each := reference()) is not None]
    if now.watch is not None:
        now.watch.made += watch.made
    if not watch.row_wise or streams != host_states():
        return output, None
    settings.settle()
    ours = set(map(id, kept))
    found = {path: rows for path, rows in objects.search((output, args, kwargs)).items() if id(rows) in ours}
    if ours - set(map(id, found.values())) or any(rows.numbers for rows in found.values()):
        return output, None
    steps_of = history.current_call().steps_of
    wraps = {
        path: functools.partial(_wrap, rows.row_dim, rows.owners, steps_of(rows.history))
        for path, rows in found.items()
    }
    return output, RowWise(settings, sizes, sizes, dict(wraps), watch.numbers.remember())


def _show_to_outer_watch(verdict: RowWise) -> None:
    if now.watch is not None:
        now.watch.numbers.repeat(verdict.numbers)


def _wrap(dim: int, owners: Ownership, steps: int, part: Any) -> Any:
    if not isinstance(part, Tensor) or type(part) is Rows:
        return part
    return Rows.of(part, dim, owners).with_history(history.current_call().history_of(steps))


def _has_only_given_rows(verdict: RowWise, args: Any, kwargs: Any) -> bool:
    """Rows that were merged with another dimension have other owners at each of its sizes."""
    given = {rows.owners for rows in objects.search((args, kwargs)).values()}
    return all(wrap.args[1] in given for wrap in verdict.batches.values())  # type: ignore[attr-defined]
