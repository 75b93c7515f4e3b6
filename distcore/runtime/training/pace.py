"""Telling, from a loop's steps and the batches that it has fetched, how many it has not yet trained on."""

import attrs

_EARLY_STEPS = 4


@attrs.define
class Pace:
    """A feed's batches against a loop's steps, which are a manager's or else its backward passes.

    A loop *leads* if every step takes the same number of batches, its *rate*, and more than that had been
    fetched by the first step. The lead may shrink, as at the end of a pass, but never grows beyond the first.
    """

    rate: int | None = None
    """Until two steps show it, this is the rate of the run that saved."""
    batches: int = 0
    steps: int = 0
    is_steady: bool = True
    """Whether one rate explains all steps so far."""
    is_trailing: bool = False
    """Whether the latest step trained on what a leading loop had left of a pass, and fetched nothing."""
    has_run_out: bool = False
    """Whether the latest step came after its pass had run out, and an earlier one within a pass."""
    is_each_step: bool = False
    """Whether every step has been noted, right after it was made. At first, as in the run that saved."""
    ends_pass: bool = False
    """Whether the latest step was noted like that, and the pass ran out while it fetched."""
    _first: tuple[int, int] | None = None
    """The batches and steps at the first step within a pass."""
    _latest: tuple[int, int] | None = None
    """The batches at the latest step, and its number."""
    _least_rate: int = 1
    _early: list[tuple[int, int, int]] = attrs.Factory(list)
    """The batches, the steps and the epoch of each of the first notes that followed a fetch."""

    @property
    def is_known(self) -> bool:
        """Whether `untrained` can be relied on."""
        return self._first is not None and self.is_steady and (self.rate is not None or not self.steps)

    @property
    def untrained(self) -> int:
        """The batches that have been fetched beyond those of the steps."""
        return self.batches - (self.rate or 0) * self.steps

    @property
    def may_lead(self) -> bool:
        """Whether there is a sign of a lead. One step that took two batches is such a sign."""
        if self._first is None:
            return False
        batches, steps = self._first
        if self.is_steady:
            return batches > (self.rate or 1) * steps
        # Without a rate, only a first step that took one batch, or as many as the next, shows no lead.
        surplus = [batches * count - fetched * steps for fetched, count, _ in self._early[1:3]]
        if len({epoch for *_, epoch in self._early}) > 1:  # A step at the end of a pass may be short.
            return batches > steps and all(surplus) and max(surplus) > 0
        return batches > steps and any(surplus)

    @property
    def has_lost_lead(self) -> bool:
        """Whether there were extra steps, in a loop that does not fetch as many as at first in one go."""
        (first, steps, _), *later = self._early
        return bool(later) and later[0][0] != first and self.untrained < first - (self.rate or 0) * steps

    @property
    def unused(self) -> int:
        """The batches that have been fetched since the latest step."""
        return self.batches - self._latest[0] if self._first and self._latest else 0

    def restart(self) -> None:
        """Forget what was fetched before the first step, as for a look at the data."""
        if self._first is None:
            self.batches = self.steps = 0

    def note(self, step: int, previous: int, epoch: int, is_within_pass: bool) -> None:
        """Count the steps up to one. `previous` is the one that was noted before it."""
        fetched, previous = self._latest or (0, previous)
        self._latest = self.batches, step
        self.steps += step - previous
        self.is_trailing = False
        self.has_run_out = self._first is not None and step != previous and not is_within_pass
        self.is_each_step &= step - previous in (0, 1)
        self.ends_pass = (
            self.is_each_step and step != previous and self.batches > fetched and not is_within_pass
        )
        if self._first is None:
            if not (is_within_pass and self.batches):
                return self.restart()
            self._first = self.batches, self.steps
            self._early, self.is_each_step = [(*self._first, epoch)], self.steps == 1
            self.is_steady = 0 <= self.steps <= self.batches
            if self.is_steady and (self.steps > 1 or self.batches == self.steps):
                self.rate = self.batches // self.steps
            return
        if self.batches > fetched and len(self._early) < _EARLY_STEPS:
            self._early.append((self.batches - fetched, step - previous, epoch))
        # Until it fetches again or runs out, a loop may only be taking several steps on one batch.
        is_telling = self.rate is not None or len(self._early) > 1 or not is_within_pass
        if step != previous and self.is_steady and is_telling:
            self._fit(*self._first, step > previous)
            is_left = self.has_run_out and self.batches == fetched
            self.is_trailing = is_left and self.may_lead and self._first[1] > 0

    def _fit(self, first_batches: int, first_steps: int, goes_on: bool) -> None:
        """Take the least rate at which the lead has never grown, unless the steps then lack batches."""
        batches, steps = self.batches - first_batches, self.steps - first_steps
        if goes_on:
            self.rate = self._least_rate = max(self._least_rate, -(-batches // steps))
        self.is_steady = goes_on and self.untrained >= 0


@attrs.define
class GradientPace(Pace):
    """The pace of backward passes. It also knows a loop that accumulates gradients over *groups*.

    Such a loop fetches several batches, and makes a backward pass for each before it fetches again.
    """

    in_groups: bool = False
    _group: int = 0
    """How many batches the loop last fetched in one go."""
    _rest: int = 0
    """That number, less the steps since."""
    _uses_up: bool = True
    """Whether each fetch so far came when that was 0."""

    @property
    def rest_of_group(self) -> int:
        """The batches of the latest group that have had no backward pass."""
        return max(self._rest, 0) if self.in_groups else 0

    @property
    def is_caught_up(self) -> bool:
        """Whether the backward passes show that no batch is waiting for one."""
        is_behind = self.rest_of_group if self.in_groups else self.may_lead or not self.is_steady
        return self._first is not None and not (is_behind or self.unused)

    def add_step(self, epoch: int, is_within_pass: bool) -> None:
        """Count one more backward pass."""
        if fetched := self.unused if self._first else self.batches:
            self._uses_up &= not self._rest
            # At the end of a pass, a loop that leads uses up its batches too.
            is_telling = self._first is not None and not self.has_run_out
            is_group = fetched > 1 or not is_within_pass
            self.in_groups |= is_telling and self._uses_up and self._group > 1 and is_group
            self._group = self._rest = fetched
        self._rest -= 1
        previous = self._latest[1] if self._latest else 0
        self.note(previous + 1, previous, epoch, is_within_pass)
