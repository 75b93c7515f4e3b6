"""How far a feed has got, so that a checkpoint can bring a new one to the same batch."""

import functools
import json
from collections.abc import Iterator, Mapping
from typing import Any

from distcore.backend import Training
from distcore.backend.checkpoints import Checkpoints, Opaque, Parts
from distcore.backend.draws import derive
from distcore.backend.generators import global_generators
from distcore.errors import CheckpointError


class Position:
    """The number of batches taken in this pass over a source, and the random state that ordered the pass.

    To resume, a feed starts the pass again with that random state and skips as many batches.
    """

    def __init__(self, framework: type[Checkpoints], source: Any, shares: int | None = None) -> None:
        """`shares` is the number of sources in the job, unless all processes read the same."""
        self._framework = framework
        self._source = source
        self._kind = "a position in global batches" if shares is None else f"a position in {shares} shares"
        self._is_stateful = hasattr(source, "state_dict") and hasattr(source, "load_state_dict")
        self.passes = 0
        """How many have been started."""
        self.batches = 0
        self.checksum: int | None = None
        """Of the first batch of the latest pass, where the feed knows it."""
        self.is_resuming = False
        self._taken = 0
        """From a source that can be read only once."""
        self._order: dict[str, Any] = {}
        """The states, at the start of the pass, of the generators that starting it drew from."""
        self._before: dict[str, Any] = {}
        self._interrupted: dict[str, Any] = {}
        self._seeds: dict[str, int] | None = None

    @property
    def number(self) -> int:
        """Of the pass that has begun, from 0."""
        return self.passes - bool(self.batches)

    def seeds(self, training: Training) -> dict[str, int]:
        """Return rank 0's seed, for each generator, of the draws for rows in the pass that has begun."""
        if self._seeds is None:
            generators: dict[str, Any] = {**training.generators(), **self._own}
            mine = {name: derive(generator.get(), self.number) for name, generator in generators.items()}
            self._seeds = (training.alignment.poll("shard_batches", mine) or [mine])[0]
        return self._seeds

    def begin(self) -> int:
        """Note that a pass starts, and return how many batches to skip before `caught_up`."""
        is_once = isinstance(self._source, Iterator)
        if self.is_resuming and not self._is_stateful:
            for name, generator in self._generators.items():
                if self._order.get(name) is not None:
                    if name not in self._own:
                        self._interrupted[name] = generator.get()
                    generator.put(self._order[name])
            if is_once:
                return self.batches - self._taken
            if self.batches:
                return self.batches
        if not (is_once and self.batches) and not (self.is_resuming and self.batches):
            self.batches, self._seeds = 0, None
            self._before = {name: generator.get() for name, generator in self._generators.items()}
        return 0

    def caught_up(self) -> None:
        """Give the program its own random state back."""
        while self._interrupted:
            name, state = self._interrupted.popitem()
            self._generators[name].put(state)
        self.is_resuming, self._taken = False, self.batches

    def advance(self) -> None:
        """Count a batch that has been taken from the source."""
        if not self.batches:
            self.passes += 1
            self._order = {
                name: state
                for name, state in self._before.items()
                if name in self._own or state != self._generators[name].get()
            }
        self._taken = self.batches = self.batches + 1

    def end(self) -> None:
        """Note that the source is exhausted."""
        if not isinstance(self._source, Iterator):
            self.checksum = None if self._order else self.checksum
            self.batches, self._order = 0, {name: generator.get() for name, generator in self._own.items()}

    def parts(self, feed: Any) -> Parts:
        """Describe it for a checkpoint."""
        children: dict[str, Any] = {"position": Opaque(self._state, self._restore, self._kind)}
        if self._is_stateful:
            children["source"] = Opaque(self._source.state_dict, self._source.load_state_dict)
        for name, generator in {} if self._is_stateful else self._generators.items():
            children[f"order.{name}"] = Opaque(
                functools.partial(self._order.get, name),
                functools.partial(self._order.__setitem__, name),
                random=True,
                local=generator.local,
            )
        return Parts(children, lambda _: feed)

    def _state(self) -> dict[str, Any]:
        return {
            "passes": self.passes,
            "batches": self.batches,
            "checksum": self.checksum,
            "seeds": json.dumps(self._seeds),
        }

    def _restore(self, state: Mapping[str, Any]) -> None:
        if isinstance(self._source, Iterator) and state["batches"] < self._taken and not self._is_stateful:
            raise CheckpointError(
                f"The input is to resume after {state['batches']} batches, but its iterator has given "
                f"{self._taken} and cannot go back. Load into a new feed."
            )
        self.passes, self.batches, self.is_resuming = state["passes"], state["batches"], True
        self.checksum = None if self._is_stateful else state["checksum"]
        self._seeds = json.loads(state.get("seeds", "null"))

    @functools.cached_property
    def _own(self) -> Mapping[str, Opaque]:
        return self._framework.generators_of(self._source)

    @functools.cached_property
    def _generators(self) -> Mapping[str, Opaque]:
        return global_generators(self._framework.shuffling_generators()) | dict(self._own)


class Resumable:
    """A feed that may be part of a checkpoint's state."""

    position: Position
