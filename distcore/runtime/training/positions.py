"""How far a feed has got, so that a checkpoint can bring a new one to the same batch."""

import contextlib
import copy
import functools
import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import attrs

from distcore.backend import Training
from distcore.backend.checkpoints import Checkpoints, Opaque
from distcore.backend.draws import derive_seed
from distcore.backend.generators import global_generators
from distcore.errors import CheckpointError

KIND = "a position in "
"""How the kind of every position in a checkpoint begins."""
RANDOM_PART: Mapping[str, Any] = {"random": True, "local": True, "optional": True}
"""What a checkpoint must know of the random state that a feed keeps besides its position."""
_DRAWS = "draws"


class Position:
    """The number of examples taken in this pass over a source, and the random state that ordered the pass.

    To resume, a feed starts the pass again with that random state and skips as many examples.
    """

    def __init__(
        self, framework: type[Checkpoints], source: Any, share: int = 0, shares: int | None = None
    ) -> None:
        """`shares` is the number of sources in the job, unless all processes read the same."""
        self._framework = framework
        self._source = source
        self._share = share
        self.kind = KIND + ("global batches" if shares is None else f"{shares} shares")
        self.is_shared = shares is not None
        self.is_stateful = hasattr(source, "state_dict") and hasattr(source, "load_state_dict")
        self.is_repeatable = not isinstance(source, Iterator)
        self.passes = 0
        """How many have been started."""
        self.batches = 0
        self.examples: list[int] | None = None
        """For each share. The first release counted only batches."""
        self.marks: list[Any] | None = None
        """For each share, the `Mark` of the latest pass."""
        self.indices: list[int] | None = None
        """If a sampler orders the latest pass, the length of its first batch and a checksum of that."""
        self.is_resuming = False
        """From a load until the feed has caught up."""
        self.was_loaded = False
        """Whether the pass that has begun is the first since a load."""
        self.workers: Mapping[str, Any] = {}
        """The random state that a loader's workers had after their latest batches."""
        self.must_draw_alike = True
        """Whether it is an error if workers that a load has started anew draw otherwise."""
        self.examples_read = self._taken = 0
        """The examples and the batches that have come from a source that can be read only once."""
        self._order: dict[str, Any] = {}
        """The states, at the start of the pass, of the generators that starting it drew from."""
        self._before: dict[str, Any] = {}
        self._interrupted: dict[str, Any] = {}
        self._seeds: dict[str, int] | None = None
        self._draws = None if self.is_stateful else framework.draws_of(source)
        """The generators of the source's code. They are rewound and given back like the global ones."""

    @property
    def number(self) -> int:
        """Of the pass that has begun, from 0."""
        return self.passes - bool(self.batches)

    def seeds(self, training: Training) -> dict[str, int]:
        """Return rank 0's seed, for each generator, of the draws for rows in the pass that has begun."""
        if self._seeds is None:
            generators: dict[str, Any] = {**training.generators(), **self._own}
            mine = {name: derive_seed(generator.get(), self.number) for name, generator in generators.items()}
            self._seeds = (training.alignment.poll("shard_batches", mine) or [mine])[0]
        return self._seeds

    @property
    def own_examples(self) -> int | None:
        """Those of this process's share."""
        return None if self.examples is None else self.examples[self._share]

    @property
    def own_mark(self) -> Any:
        """That of this process's share."""
        return self.marks and self.marks[self._share]

    @property
    def can_end_early(self) -> bool:
        """Whether a pass has begun, over a source that would start anew and keeps no position of its own."""
        return bool(self.batches) and self.is_repeatable and not self.is_stateful

    @property
    def has_been_read(self) -> bool:
        """Whether the source's first batch is gone for good."""
        return not self.is_repeatable and bool(self._taken)

    def prepare_source(self) -> bool:
        """After a load, make a source start as it would after the passes before. Call this before `begin`.

        Return whether the workers of those passes are gone, and it must be shown that this changes nothing.
        """
        if not self.is_resuming or self.is_stateful:
            return False
        with self.keeping_generators(own=True):
            return bool(self._framework.prepare_pass(self._source, self.number)) and self.must_draw_alike

    def begin(self) -> int:
        """Note that a pass starts, and return how many batches to skip before `caught_up`."""
        self.was_loaded = self.is_resuming and not self.is_stateful
        if self.was_loaded:
            for name, generator in self._generators.items():
                if self._order.get(name) is not None and name not in self._own:
                    self._interrupted[name] = generator.get()
            self.rewind()
        if self.batches and (self.is_resuming or not self.is_repeatable):
            return self.batches - self._taken if self.was_loaded else 0
        self.batches, self.examples, self._seeds = 0, None, None
        self._before = {name: generator.get() for name, generator in self._generators.items()}
        return 0

    def rewind(self) -> None:
        """Give the generators the states with which the saved pass began."""
        for name, generator in self._generators.items():
            if self._order.get(name) is not None:
                generator.put(self._order[name])

    def caught_up(self) -> None:
        """Give the program its own random state back."""
        while self._interrupted:
            name, state = self._interrupted.popitem()
            self._generators[name].put(state)
        self.is_resuming = False
        self._note_reading()

    def advance(self, examples: list[int] | None) -> None:
        """Count a batch that has been taken, given the examples of each share up to its end."""
        if not self.batches:
            self.passes += 1
            self._order = {
                name: state
                for name, state in self._before.items()
                if name in (*self._own, _DRAWS) or state != self._generators[name].get()
            }
        self.batches, self.examples = self.batches + 1, examples
        self._note_reading()

    def end(self) -> None:
        """Note that the pass is over. A source that can be read only once goes on where it is."""
        if self.is_repeatable:
            # If the generators order the next pass, there is no need to find this one.
            if any(state is not None for state in self._order.values()):
                self.marks = self.indices = None
            self.examples = None
            self.batches, self._order = 0, {name: generator.get() for name, generator in self._own.items()}

    @contextlib.contextmanager
    def keeping_generators(self, *, own: bool) -> Iterator[None]:
        """Return a scope whose draws from the global generators, and perhaps the source's own, are undone."""
        generators = [each for name, each in self._generators.items() if own or name not in self._own]
        states = [generator.get() for generator in generators]
        yield
        for generator, state in zip(generators, states, strict=True):
            generator.put(state)

    def global_states(self) -> dict[str, Any]:
        """Return the states of the global generators."""
        return {name: generator.get() for name, generator in self._global.items()}

    @contextlib.contextmanager
    def drawing_from(self, states: Mapping[str, Any]) -> Iterator[None]:
        """Return a scope in which the global generators go on from earlier states, and which is undone."""
        before = self.global_states()
        for name in self._global.keys() & states.keys():
            self._global[name].put(states[name])
        try:
            yield
        finally:
            for name, state in before.items():
                self._global[name].put(state)

    def others(self) -> dict[str, Opaque]:
        """Return what a checkpoint holds beside `state`: the source's own state, or else what ordered it."""
        if self.is_stateful:
            return {"source": Opaque(self._source.state_dict, self._source.load_state_dict)}
        draws = {_DRAWS: attrs.evolve(self._draws, optional=True)} if self._draws else {}
        draws["workers"] = Opaque(
            lambda: self.workers, functools.partial(setattr, self, "workers"), **RANDOM_PART
        )
        return draws | {
            f"order.{name}": Opaque(
                functools.partial(self._order.get, name),
                functools.partial(self._order.__setitem__, name),
                random=True,
                local=generator.local,
                optional=name == _DRAWS,
            )
            for name, generator in self._generators.items()
        }

    def state(self) -> dict[str, Any]:
        """Return the counts and checksums."""
        return {
            "passes": self.passes,
            "batches": self.batches,
            "examples": self.examples,
            "marks": self.marks,
            "indices": self.indices,
            "seeds": json.dumps(self._seeds),
        }

    def restore(self, state: Mapping[str, Any]) -> None:
        """Take what `state` gave. The next pass then catches up."""
        if self.has_been_read and state["batches"] < self._taken and not self.is_stateful:
            raise CheckpointError(
                f"The input is to resume after {state['batches']} batches, but its iterator has given "
                f"{self._taken} and cannot go back. Load into a new feed."
            )
        self.passes, self.batches, self.is_resuming = state["passes"], state["batches"], True
        self.examples, self.marks, self.indices = map(state.get, ("examples", "marks", "indices"))
        if state.get("checksum") is not None:  # The first release kept only this part of a `Mark`.
            self.marks = [[None, state["checksum"], None, []]]
        self.workers, self.must_draw_alike = {}, True
        self._seeds = json.loads(state.get("seeds", "null"))

    def snapshot(self, *, ended: bool) -> "Position":
        """Return a copy that can be saved later, perhaps with the pass over."""
        snapshot = copy.copy(self)
        if self._draws:
            states = self._draws.get()
            snapshot._draws = attrs.evolve(self._draws, get=lambda: states)
        if ended:
            snapshot.end()
        return snapshot

    def backup(self) -> Callable[[], None]:
        """Return a function that undoes a load."""
        old = vars(self) | {"_order": dict(self._order)}
        return lambda: vars(self).update(old)

    def _note_reading(self) -> None:
        if not self.is_repeatable:
            self._taken, self.examples_read = self.batches, self.own_examples or 0

    @functools.cached_property
    def _own(self) -> Mapping[str, Opaque]:
        return self._framework.generators_of(self._source)

    @functools.cached_property
    def _global(self) -> dict[str, Opaque]:
        return global_generators(self._framework.shuffling_generators(), stand_ins=False)

    @functools.cached_property
    def _generators(self) -> Mapping[str, Opaque]:
        return ({_DRAWS: self._draws} if self._draws else {}) | self._global | dict(self._own)
