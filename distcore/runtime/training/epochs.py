"""Where a feed's passes end, and when a resumed loop must say where it goes on.

A load continues the saved pass after the last batch that was trained on. Where a loop could mean something
else by its checkpoint, nothing is guessed: the feed raises, unless the program has said which it wants.
"""

import collections
import contextlib
import gc
import itertools
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from distcore.backend import ShardedBatches
from distcore.backend.checkpoints import Opaque, Parts
from distcore.errors import ArgumentError, CheckpointError
from distcore.runtime.training.pace import GradientPace, Pace
from distcore.runtime.training.positions import RANDOM_PART, Position
from distcore.runtime.training.progress import Point, Progress, unclear
from distcore.tensors.examples import is_per_rank

_MAX_LEAD = 64

_feeds: "weakref.WeakValueDictionary[int, Resumable]" = weakref.WeakValueDictionary()
_fetches = itertools.count(1)


def _live_feeds() -> list["Resumable"]:
    """Another thread may be making one, so this does not iterate over the dictionary."""
    return [feed for reference in _feeds.valuerefs() if (feed := reference()) is not None]


def note_step(step: int, previous: int) -> None:
    """Tell every feed how many updates have been made, and how many at the manager's call before."""
    for feed in _live_feeds():
        feed._note_step(step, previous)


def note_gradient() -> None:
    """Count a backward pass as a step of the feeds that the loop has last fetched from."""
    feeds = [] if is_per_rank() else [feed._progress for feed in _live_feeds()]
    if latest := max((each.fetch for each in feeds), default=0):
        for each in feeds:
            # One that has run out before another gave a batch has served something else, such as validation.
            each.trains = each.fetch == latest or bool(each.fetch and each.batches)
    for each in feeds:
        each.note_gradient()


@contextlib.contextmanager
def saving_step(*, is_last: bool) -> Iterator[None]:
    """Return a scope in which feeds are saved as of the step just noted, which may be the job's last."""
    feeds = _live_feeds()
    for feed in feeds:
        feed._is_at_step, feed._is_stopping = True, is_last
    try:
        yield
    finally:
        for feed in feeds:
            feed._is_at_step = feed._is_stopping = False


def epoch_of(state: Mapping[str, Any]) -> int:
    """Return the number of passes that are over in a saved position."""
    return int(state["loop"][0] if "loop" in state else state["passes"] - bool(state["batches"]))


class _Saved(NamedTuple):
    """Where a checkpoint puts a feed."""

    point: Point
    doubt: str | None
    given_back: int = 0
    by_gradients: bool = False
    """Whether backward passes have shown this, and not a manager's steps."""


class Resumable(ShardedBatches, ABC):
    """A feed, which may be part of a checkpoint's state."""

    def __init__(self, position: Position, remainder: str) -> None:
        self.position = position
        self.remainder = remainder
        self._progress = Progress()
        self._resumed: Callable[[], Any] | None = None
        """Gives the first iterator since a load."""
        self._iterator: Callable[[], Any] = lambda: None
        """Gives the latest iterator, while the loop holds it."""
        self._is_at_step = self._is_stopping = False
        self._recent: collections.deque[Point] = collections.deque(maxlen=_MAX_LEAD)
        """The points just before the latest batches."""
        _feeds[id(self)] = self

    def __iter__(self) -> Iterator[Any]:
        iterator = self._iterate(None)
        self._iterator = weakref.ref(iterator)
        self._resumed = self._iterator if self.position.is_resuming else None
        return iterator

    @property
    def epoch(self) -> int:
        """The number of passes that are over."""
        return self._progress.epoch

    def epochs(self, count: int) -> range:
        """Return the numbers of those among so many epochs that are not over. Loop over them after a load."""
        self._progress.knows_epoch = True
        return range(self.epoch, count)

    def take(self, batches: int) -> Iterator[Any]:
        """Iterate over a pass that ends after so many batches. Those from before a load count."""
        if batches < 1:
            raise ArgumentError(f"take: batches is {batches!r}. Give a whole number above 0.")
        self._iterator = weakref.ref(iterator := self._iterate(batches))
        return iterator

    def continue_pass(self, *, skip_fetched: bool = False) -> None:
        """Say, on every rank after a load, that the loop goes on with what is left of the saved pass.

        Args:
            skip_fetched: The batches that the saving loop seemed to have fetched ahead are not wanted again.
        """
        progress = self._progress
        progress.to_skip += progress.given_back if skip_fetched else 0
        progress.unconfirmed, progress.loaded_doubt, progress.given_back = None, None, 0
        self.position.must_draw_alike = False

    def end_pass(self) -> None:
        """Say, on every rank, that the loop is done with the current pass, if one has begun."""
        if self.position.is_resuming or self._progress.loaded_doubt:
            self.continue_pass()
        else:
            self._cut_short()
        if self._progress.batches:
            self._end()
        self._progress.before_end = None

    def parts(self) -> Parts:
        """Describe the feed for a checkpoint."""
        own = Opaque(self._state, self._restore, self.position.kind, backup=self._backup)
        saved = self._saved_point()
        ahead = [point.random for point in self._recent][len(self._recent) - saved.given_back :]
        again = Opaque(lambda: [*ahead, *self._progress.ahead], self._set_ahead, **RANDOM_PART)
        return Parts({"position": own, "ahead": again, **saved.point.position.others()}, lambda _: self)

    def final_check(self) -> Callable[[], None] | None:
        """After a load, return what raises at the end of the run if the loop may have lost an epoch."""
        return None if self._progress.unconfirmed is None else self._progress.check_epochs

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
            raise unclear(progress.loaded_doubt)
        if progress.batches or progress.was_whole:
            progress.pace.restart()
            progress.gradients.restart()
        if position.is_repeatable and not position.is_resuming:
            if position.can_end_early:  # The source starts again.
                self._cut_short()
                progress.epoch += progress.is_epoch
                progress.gradients = GradientPace(progress.gradients.rate)
            progress.batches = 0
        progress.is_epoch = False
        may_be_empty = progress.knows_epoch or progress.unconfirmed != progress.epoch
        before, point = progress.batches, self._point()
        try:
            for item in itertools.islice(
                self._drawing_again(self._one_pass()), limit and max(limit - before, 0)
            ):
                progress.batches += 1
                progress.has_left, progress.reader = False, threading.get_ident()
                if progress.to_skip:
                    progress.to_skip -= 1
                else:
                    progress.pace.batches += 1
                    progress.gradients.batches += 1
                    progress.fetch = next(_fetches)
                    self._recent.append(point)
                    yield item
                    progress.check_gradients()
                point = self._point()
        except GeneratorExit:
            progress.has_left = True
            raise
        if progress.batches == before and not may_be_empty and (limit or position.is_repeatable):
            progress.got_empty_pass = True
        progress.before_end, progress.was_whole = point, not before
        self._end()

    def _drawing_again(self, items: Iterator[Any]) -> Iterator[Any]:
        """Fetch what was given back with the draws that it had, which the saved generators have made."""
        progress = self._progress
        while progress.ahead and progress.ahead[0]:
            with self.position.drawing_from(progress.ahead[0]):
                found = list(itertools.islice(items, 1))
            if not found:
                return
            progress.ahead = progress.ahead[1:]
            yield found.pop()
        progress.ahead = ()
        yield from items

    def _set_ahead(self, states: Sequence[Any]) -> None:
        self._progress.ahead = states

    def _point(self) -> Point:
        progress, position = self._progress, self.position
        paces = progress.pace, progress.gradients
        is_early = all(not pace.steps and pace.batches <= _MAX_LEAD for pace in paces)
        is_kept = is_early or any(pace.may_lead for pace in paces)
        random = progress.ahead[0] if progress.ahead else position.global_states() if is_kept else None
        starts_again = position.can_end_early and not progress.batches and not position.is_resuming
        return Point(position.snapshot(ended=starts_again), progress.epoch, progress.batches, random)

    def _note_step(self, step: int, previous: int) -> None:
        progress = self._progress
        progress.pace.note(step, previous, progress.epoch, bool(progress.batches))
        progress.is_epoch |= progress.knows_epoch and step != previous and not progress.has_left
        if progress.pace.batches and not progress.by_gradients:
            progress.check_lead(progress.pace)

    def _saved_point(self) -> _Saved:
        """Go back to the end of a pass that has run out, if the loop may not have gone beyond it."""
        saved, progress = self._after_training(), self._progress
        end, pace, gradients = progress.before_end, progress.pace, progress.gradients
        if end is None or progress.batches or saved.given_back or saved.doubt or self.position.is_stateful:
            return saved
        is_held, is_last_step = self._iterator() is not None, self._is_at_step and pace.ends_pass
        if (is_last_step and is_held) or (self._is_at_step and pace.is_known and pace.is_trailing):
            return _Saved(end, None)
        # A loop that fetches groups would have made a backward pass since, if it were still in the pass.
        may_be_within = is_held and progress.trains and (gradients.has_run_out or not gradients.in_groups)
        if (is_last_step or may_be_within) and not self._is_stopping:
            return _Saved(end, "last step")
        return saved

    def _after_training(self) -> _Saved:
        """Go by a manager's steps if they explain the batches, and else by the backward passes."""
        progress, pace = self._progress, self._progress.pace
        now = _Saved(Point(self.position, progress.epoch, progress.batches), progress.doubt())
        if now.doubt == "read ahead":
            return now
        # A job that leaves a pass only to stop has interrupted it.
        is_interrupted = now.doubt == "left" and self._is_stopping and not progress.cuts_short
        if self._is_at_step and pace.is_known and not progress.only_seems_to_lead:
            if (pace.may_lead or is_interrupted) and (saved := self._before(pace.untrained, now)):
                doubt = None if is_interrupted else now.doubt
                return _Saved(saved.point, doubt, saved.given_back if pace.may_lead else 0)
        elif progress.trains or progress.gradients.steps > 1:
            return self._by_gradients(now)
        return self._doubted(now, pace) if pace.may_lead else now

    def _by_gradients(self, now: _Saved) -> _Saved:
        progress, pace = self._progress, self._progress.gradients
        if progress.left_over:
            return self._unused(progress.left_over + pace.batches, now)
        if pace.rest_of_group:
            return self._unused(pace.rest_of_group + pace.unused, now)
        if pace.may_lead and not pace.in_groups:
            is_known = pace.is_known and not (progress.batches and pace.has_lost_lead)
            if not (is_known and (saved := self._before(pace.untrained, now))):
                return self._doubted(now, pace)
            return saved._replace(by_gradients=True)
        if not (pace.unused and progress.batches and progress.trains) or progress.is_late or now.doubt:
            return now
        return self._unused(pace.unused, now)

    def _unused(self, count: int, now: _Saved, doubt: str = "unused") -> _Saved:
        """Give back batches that may be for the next step, or that the loop may be done with."""
        return self._before(count, now._replace(doubt=now.doubt or doubt)) or now._replace(doubt="lead")

    def _before(self, count: int, now: _Saved) -> _Saved | None:
        """Give the latest batches back, if that is possible."""
        if not 0 <= count <= (0 if self.position.is_stateful else len(self._recent)):
            return None
        return _Saved(self._recent[-count] if count else now.point, now.doubt, count)

    def _doubted(self, now: _Saved, pace: Pace) -> _Saved:
        """Say that a loop may lead by a number that its steps do not show."""
        if now.doubt or not self._progress.batches:
            return now
        if pace.is_steady and pace.rate is None:
            return self._unused(pace.batches - pace.steps, now, "first step")
        return now._replace(doubt="lead")

    def _cut_short(self) -> None:
        """Note that the loop, and not the feed, ends a pass. A single batch is only a look at the data."""
        progress = self._progress
        is_cut = progress.batches > 1
        # The loaded pass may have run out before the loop's count did, so the next one tells too.
        if progress.unconfirmed in (progress.epoch, progress.epoch - is_cut):
            raise unclear("cut short")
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
        self._progress.check_gradients()
        (position, epoch, batches, _), doubt, lead, is_theirs = self._saved_point()
        pace, gradients = self._progress.pace, self._progress.gradients
        has_rate = pace.is_steady and not self._progress.only_seems_to_lead
        return position.state() | {
            "loop": [epoch, batches, doubt],
            "pace": [pace.rate if has_rate else None, lead],
            "each step": pace.is_each_step,
            # Ranks may differ in backward passes that nothing depends on, and their positions must not.
            "gradients": [gradients.rate if gradients.is_steady and gradients.may_lead else None, is_theirs],
        }

    def _restore(self, state: Mapping[str, Any]) -> None:
        self.position.restore(state)
        epoch, batches, doubt = state.get("loop", (epoch_of(state), state["batches"], None))
        rate, lead = state.get("pace", (None, 0))
        self._progress.got_empty_pass = False
        self._progress = Progress(epoch, batches, loaded_doubt=doubt, given_back=lead, pace=Pace(rate))
        self._progress.pace.is_each_step = state.get("each step", False)
        self._progress.unconfirmed = epoch if batches else None
        self._progress.gradients.rate, self._progress.by_gradients = state.get("gradients", (None, False))

    def _backup(self) -> Callable[[], None]:
        progress, put_back = self._progress, self.position.backup()

        def undo() -> None:
            self._progress = progress
            put_back()

        return undo
