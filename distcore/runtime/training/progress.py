"""What a loop has done with a feed, and the errors for a checkpoint that does not show where it was."""

import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import attrs

from distcore.errors import CheckpointError
from distcore.runtime.training.pace import GradientPace, Pace
from distcore.runtime.training.positions import Position

_DOUBTS = {
    "left": (
        "was saved after the loop had left a pass, which may be over or interrupted. If the loop left before "
        "training on the last batch that it fetched, continuing may skip that batch",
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
    "lead": (
        "was saved by a loop that had fetched more batches than its steps explain, so it may count some that "
        "were never trained on",
        "Let the source read ahead, and not the loop",
    ),
    "first step": (
        "was saved at a run's first step, when the loop had fetched more batches than its steps explain. "
        "Continuing counts one as trained on for each backward pass, or else for the step, and gives the "
        "others again, unless you pass skip_fetched=True",
        "Save from the second step on",
    ),
    "unused": (
        "was saved after the loop had fetched batches that no backward pass has followed. Continuing gives "
        "them again, unless you pass skip_fetched=True",
        "Save between a step and the next fetch",
    ),
    "last step": (
        "was saved when a pass had run out, perhaps before its last step, so what the loop does after a "
        "pass may or may not have happened",
        "Call a manager's maybe_save inside the loop over the batches, or feed.end_pass() before a save that "
        "follows that loop",
    ),
}
"""Why a checkpoint may not show where the loop was, and how a program avoids that."""


class Point(NamedTuple):
    """Where a feed was at some time."""

    position: Position
    epoch: int
    batches: int
    random: dict[str, Any] | None = None
    """The states of the global generators, if the next batch might be given back."""


@attrs.define
class Progress:
    """What the loop has done with a feed."""

    epoch: int = 0
    batches: int = 0
    """Those given in this pass."""
    has_left: bool = False
    """Whether the loop has dropped its iterator before the pass's end."""
    was_whole: bool = False
    """Whether one iterator gave all of the latest pass that ran out."""
    cuts_short: bool = False
    """Whether it has ended an earlier pass itself."""
    reader: int | None = None
    """The thread that took the latest batch."""
    unconfirmed: int | None = None
    """The epoch that was loaded after it had begun, unless the program has said that it goes on."""
    knows_epoch: bool = False
    """Whether the loop has taken its epochs from the feed since the load."""
    is_epoch: bool = False
    """Whether such a loop has trained on this pass, which therefore counts even if it is cut short."""
    before_end: Point | None = None
    """The point just before the feed last ran out, unless the program has ended the pass since."""
    got_empty_pass: bool = False
    """Whether the loaded pass had no batch left, and the loop may have counted that as an epoch."""
    loaded_doubt: str | None = None
    given_back: int = 0
    """The batches that the saving loop had fetched ahead, until this loop shows that it does so too."""
    ahead: Sequence[Any] = ()
    """For each of those that is still to come, `Point.random` of its first fetch."""
    to_skip: int = 0
    pace: Pace = attrs.Factory(Pace)
    """By a manager's steps."""
    gradients: GradientPace = attrs.Factory(GradientPace)
    """By the backward passes that followed its batches."""
    by_gradients: bool = False
    """Whether those showed what is `given_back`."""
    fetch: int = 0
    """The number, among all feeds, of its latest batch. It is 0 once a backward pass has followed."""
    trains: bool = False
    """Whether the latest backward pass counted as its step."""
    is_late: bool = False
    """Whether training began before its first batch."""
    left_over: int = 0
    """Of a pass that was fetched to its end before any step, the batches that no step has taken since."""

    @property
    def only_seems_to_lead(self) -> bool:
        """Whether a manager's steps mislead, as when one of the first is a pass's last, and short."""
        return self.pace.may_lead and self.gradients.is_caught_up

    def note_gradient(self) -> None:
        """Count a backward pass, if it is this feed's."""
        pace = self.gradients
        self.is_late |= not (pace.batches or self.trains)
        if self.trains:
            if self.fetch:
                self.left_over = 0 if self.batches or pace.steps else pace.batches
            self.left_over = max(self.left_over - 1, 0)
            pace.add_step(self.epoch, bool(self.batches))
            self.is_epoch = self.knows_epoch
        self.fetch = 0

    def check_lead(self, pace: Pace) -> None:
        """After the first step since a load, raise if batches were given back and this loop does not lead."""
        count, self.given_back = self.given_back, 0
        if count and not pace.may_lead:
            raise CheckpointError(
                f"shard_batches: the run that saved had fetched {count} more batches than its steps "
                "explain, so the feed gave them again, but this run does not fetch ahead. Right after "
                "the load, call feed.continue_pass() if they were not trained on, or else "
                "feed.continue_pass(skip_fetched=True). Give a manager the number of updates made."
            )

    def check_gradients(self) -> None:
        """Do that for a lead that backward passes showed. Raising within one of those would break it."""
        if self.by_gradients and self.gradients.steps:
            self.check_lead(self.gradients)

    def check_epochs(self) -> None:
        """Call this when the loop is over. One that stopped within a pass did not count passes."""
        is_short, self.got_empty_pass = self.got_empty_pass and not self.batches, False
        if is_short:
            raise CheckpointError(
                "shard_batches: this run may have stopped one epoch early. It resumed at the last batch of a "
                "pass, so its first pass was empty, and a loop over range(step // len(loader), epochs) "
                "counts that as the next epoch. No batch was skipped or repeated. Use feed.epochs(epochs) "
                "and run again. If the loop counts steps, or saves the number of its unfinished epoch, the "
                "run is complete: say so with feed.continue_pass() after the load."
            )

    def doubt(self) -> str | None:
        """Return the key in `_DOUBTS` that applies to a checkpoint which this thread saves now."""
        if self.reader not in (None, threading.get_ident()):
            return "read ahead"
        if self.batches and (self.has_left or self.cuts_short):
            return "left" if self.has_left else "cut short"
        return self.loaded_doubt


def unclear(doubt: str) -> CheckpointError:
    """Return the error for a resumed loop that has not said where it goes on."""
    cause, advice = _DOUBTS[doubt]
    return CheckpointError(
        f"shard_batches: the checkpoint {cause}. Right after loading it, call feed.continue_pass() to go on "
        f"with what is left of that pass, or feed.end_pass() to begin the next. {advice}, and later "
        "checkpoints need neither."
    )
