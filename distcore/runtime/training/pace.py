"""Telling, from a loop's steps and the batches that it has fetched, how many it has not yet trained on."""

import attrs


@attrs.define
class Pace:
    """A feed's batches against a manager's steps.

    A loop *leads* if every step takes the same number of batches, its *rate*, and more than that had been
    fetched by the first step. The lead may shrink, as at the end of a pass, but never grows beyond the first.
    """

    rate: int | None = None
    """Until two steps show it, this is the rate of the run that saved."""
    batches: int = 0
    steps: int = 0
    is_steady: bool = True
    """Whether one rate explains all steps so far."""
    has_led: bool = False
    """Whether the loop has kept its first lead for several steps."""
    is_trailing: bool = False
    """Whether the latest step trained on what a leading loop had left, and fetched nothing."""
    _first: tuple[int, int] | None = None
    """The batches and steps at the first step within a pass."""
    _latest: tuple[int, int] | None = None
    """The batches at the latest step, and the manager's number for it."""
    _least_rate: int = 1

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
        if self._first is None or not self.is_steady:
            return self.has_led
        return self._first[0] > (self.rate or 1) * self._first[1]

    def restart(self) -> None:
        """Forget what was fetched before the first step, as for a look at the data."""
        if self._first is None:
            self.batches = self.steps = 0

    def note(self, step: int, previous: int, is_within_pass: bool) -> None:
        """Count the steps up to one. `previous` is the manager's step before it."""
        fetched, previous = self._latest or (0, previous)
        self._latest = self.batches, step
        self.steps += step - previous
        self.is_trailing = False
        if self._first is None:
            if not (is_within_pass and self.batches):
                return self.restart()
            self._first = self.batches, self.steps
            self.is_steady = 0 <= self.steps <= self.batches
            if self.is_steady and (self.steps > 1 or self.batches == self.steps):
                self.rate = self.batches // self.steps
        elif step != previous and self.is_steady:
            self._fit(*self._first, step > previous)
            self.is_trailing = self.batches == fetched and self.may_lead and self._first[1] > 0

    def _fit(self, first_batches: int, first_steps: int, goes_on: bool) -> None:
        """Take the least rate at which the lead has never grown, unless the steps then lack batches."""
        batches, steps = self.batches - first_batches, self.steps - first_steps
        if goes_on:
            self.rate = self._least_rate = max(self._least_rate, -(-batches // steps))
        self.is_steady = goes_on and self.untrained >= 0
        self.has_led |= (
            self.is_steady and steps > 1 and self.untrained > 0 and batches == self._least_rate * steps
        )
