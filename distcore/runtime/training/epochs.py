"""Where a feed's passes end, and when a resumed loop must say where it goes on.

A load continues the saved pass after the last batch that the feed gave. Where a loop could mean something
else by its checkpoint, nothing is guessed: the feed raises, unless the program has said which it wants.
"""

import gc
import itertools
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import attrs

from distcore.backend import ShardedBatches
from distcore.backend.checkpoints import Opaque, Parts
from distcore.errors import ArgumentError, CheckpointError
from distcore.runtime.training.positions import Position

_DOUBTS = {
    "last batch": (
        "was saved at the last batch of a pass, which the loop may or may not count as a finished epoch",
        "Count epochs with `for epoch in range(feed.epoch, epochs)`",
    ),
    "left": (
        "was saved after the loop had left a pass, which may be over or interrupted. If the loop left before "
        "training on the last batch that it fetched, continuing skips that batch",
        "Shorten passes with feed.take(batches), and save inside the loop, after the step",
    ),
    "cut short": (
        "was saved within a pass, and the loop cuts passes short by a count that the feed does not know",
        "Shorten passes with feed.take(batches)",
    ),
    "read ahead": (
        "was saved while another thread read the feed, so it may count batches that were never trained on",
        "Iterate over the feed on the thread that saves, and let its source read ahead",
    ),
}
"""Why a checkpoint may not show where the loop was, and how a program avoids that."""


@attrs.define
class _Progress:
    """What the loop has done with a feed."""

    epoch: int = 0
    batches: int = 0
    """Those given in this pass."""
    has_left: bool = False
    """Whether the loop has dropped its iterator before the pass's end."""
    cuts_short: bool = False
    """Whether it has ended an earlier pass itself."""
    reader: int | None = None
    """The thread that took the latest batch."""
    unconfirmed: int | None = None
    """The epoch that was loaded after it had begun, unless the program has said that it goes on."""
    knows_epoch: bool = False
    """Whether the program has asked for the epoch since the load."""
    loaded_doubt: str | None = None

    def doubt(self) -> str | None:
        """Return the key in `_DOUBTS` that applies to a checkpoint which this thread saves now."""
        if self.reader not in (None, threading.get_ident()):
            return "read ahead"
        if self.batches and (self.has_left or self.cuts_short):
            return "left" if self.has_left else "cut short"
        return self.loaded_doubt


def _unclear(doubt: str) -> CheckpointError:
    """Return the error for a resumed loop that has not said where it goes on."""
    cause, advice = _DOUBTS[doubt]
    return CheckpointError(
        f"shard_batches: the checkpoint {cause}. Right after loading it, call feed.continue_pass() to go on "
        f"with what is left of that pass, or feed.end_pass() to begin the next. {advice}, and later "
        "checkpoints need neither."
    )


class Resumable(ShardedBatches, ABC):
    """A feed, which may be part of a checkpoint's state."""

    def __init__(self, position: Position, remainder: str) -> None:
        self.position = position
        self.remainder = remainder
        self._progress = _Progress()
        self._resumed: Callable[[], Any] | None = None
        """Gives the first iterator since a load."""

    def __iter__(self) -> Iterator[Any]:
        iterator = self._iterate(None)
        self._resumed = weakref.ref(iterator) if self.position.is_resuming else None
        return iterator

    @property
    def epoch(self) -> int:
        """The number of passes that are over. After a load, start the loop over epochs here."""
        self._progress.knows_epoch = True
        return self._progress.epoch

    def take(self, batches: int) -> Iterator[Any]:
        """Iterate over a pass that ends after so many batches. Those from before a load count."""
        if batches < 1:
            raise ArgumentError(f"take: batches is {batches!r}. Give a whole number above 0.")
        return self._iterate(batches)

    def continue_pass(self) -> None:
        """Say, on every rank after a load, that the loop goes on with the batch after the last one given."""
        self._progress.unconfirmed = self._progress.loaded_doubt = None

    def end_pass(self) -> None:
        """Say, on every rank, that the loop is done with the current pass, if one has begun."""
        if self.position.is_resuming or self._progress.loaded_doubt:
            self.continue_pass()
        else:
            self._cut_short()
        if self._progress.batches:
            self._end()

    def parts(self) -> Parts:
        """Describe the feed for a checkpoint."""
        own = Opaque(self._state, self._restore, self.position.kind, backup=self._backup)
        return Parts({"position": own, **self.position.others()}, lambda _: self)

    @abstractmethod
    def _one_pass(self) -> Iterator[Any]:
        """Yield the rest of the current pass."""

    def _iterate(self, limit: int | None) -> Iterator[Any]:
        progress, position = self._progress, self.position
        if self._resumed and any(type(each) is itertools.cycle for each in gc.get_referrers(self._resumed())):
            raise CheckpointError(
                "shard_batches: itertools.cycle repeats batches from memory, so the checkpoint does not show "
                "where it was. Start a new pass each time, as `while True: yield from feed` does."
            )
        self._resumed = None
        if progress.loaded_doubt:
            raise _unclear(progress.loaded_doubt)
        if position.is_repeatable and not position.is_resuming:
            if position.can_end_early:  # The source starts again.
                self._cut_short()
            progress.batches = 0
        may_be_empty = progress.knows_epoch or progress.unconfirmed != progress.epoch
        before = progress.batches
        try:
            for item in itertools.islice(self._one_pass(), limit and max(limit - before, 0)):
                progress.batches += 1
                progress.has_left, progress.reader = False, threading.get_ident()
                yield item
        except GeneratorExit:
            progress.has_left = True
            raise
        if progress.batches == before and not may_be_empty and (limit or position.is_repeatable):
            progress.loaded_doubt = "last batch"
            raise _unclear("last batch")
        self._end()

    def _cut_short(self) -> None:
        """Note that the loop, and not the feed, ends a pass. A single batch is only a look at the data."""
        progress = self._progress
        is_cut = progress.batches > 1
        # The loaded pass may have run out before the loop's count did, so the next one tells too.
        if progress.unconfirmed in (progress.epoch, progress.epoch - is_cut):
            raise _unclear("cut short")
        progress.cuts_short |= is_cut

    def _end(self) -> None:
        progress, position = self._progress, self.position
        if position.is_resuming and position.can_end_early:
            # The next pass may depend on what the source, and its own generators, did in this one.
            with position.keeping_generators(own=False):
                next(self._one_pass(), None)
        position.end()
        progress.epoch, progress.batches, progress.reader = progress.epoch + 1, 0, None

    def _state(self) -> dict[str, Any]:
        progress = self._progress
        return self.position.state() | {"loop": [progress.epoch, progress.batches, progress.doubt()]}

    def _restore(self, state: Mapping[str, Any]) -> None:
        position = self.position
        position.restore(state)
        epoch, batches, doubt = state.get("loop", (position.number, position.batches, None))
        self._progress = _Progress(epoch, batches, unconfirmed=epoch if batches else None, loaded_doubt=doubt)

    def _backup(self) -> Callable[[], None]:
        progress, put_back = self._progress, self.position.backup()

        def undo() -> None:
            self._progress = progress
            put_back()

        return undo
