"""How far a feed has got, so that a checkpoint can bring a new one to the same batch."""

import contextlib
import copy
import functools
import json
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import attrs

from distcore.backend import Training
from distcore.backend.checkpoints import Checkpoints, Opaque, Parts
from distcore.backend.draws import Generator
from distcore.backend.generators import global_generators
from distcore.errors import CheckpointError

_left: "weakref.WeakSet[Position]" = weakref.WeakSet()
"""The positions of passes whose iterator the program has dropped."""


def end_left_passes() -> None:
    """Note that the training loop goes on, so that a pass which it has left is over and not interrupted."""
    while _left:
        position = _left.pop()
        if position.can_end_early and not position.is_resuming:
            position.end_short()


@attrs.define
class _Continued:
    """A pass that went on after a load, although the program might have been done with it."""

    passes: int
    saved_at: int
    taken: int | None = None
    """The batches that the program took from it after the load, unless it took all."""


class Position:
    """The number of examples taken in this pass over a source, and the random state that ordered the pass.

    To resume, a feed starts the pass again with that random state and skips as many examples.
    If the program leaves every pass after the same number of batches, a pass of that length is saved as over.
    """

    def __init__(
        self, framework: type[Checkpoints], source: Any, share: int = 0, shares: int | None = None
    ) -> None:
        """`shares` is the number of sources in the job, unless all processes read the same."""
        self._framework = framework
        self._source = source
        self._share = share
        self._kind = "a position in global batches" if shares is None else f"a position in {shares} shares"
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
        self.checksum: int | None = None
        """What the first release kept instead: `Mark.whole`."""
        self.indices: list[int] | None = None
        """If a sampler orders the latest pass, the length of its first batch and a checksum of that."""
        self.is_resuming = False
        """From a load until the feed has caught up."""
        self.was_loaded = False
        """Whether the pass that has begun is the first since a load."""
        self.examples_read = self._taken = 0
        """The examples and the batches that have come from a source that can be read only once."""
        self._order: dict[str, Any] = {}
        """The states, at the start of the pass, of the generators that starting it drew from."""
        self._before: dict[str, Any] = {}
        self._interrupted: dict[str, Any] = {}
        self._seeds: dict[str, int] | None = None
        self._lengths: list[int] = []
        """After how many batches the program left each of the last two passes; 0 if it took all."""
        self.continued: _Continued | None = None
        self._latest: object = None
        """Stands for the iterator that was started last."""

    @property
    def number(self) -> int:
        """Of the pass that has begun, from 0."""
        return self.passes - bool(self.batches)

    def seeds(self, training: Training) -> dict[str, int]:
        """Return rank 0's seed, for each generator, of the draws for rows in the pass that has begun."""
        if self._seeds is None:
            generators: dict[str, Any] = {**training.generators(), **self._own}
            mine = {
                name: Generator.derive_seed(generator.get(), self.number)
                for name, generator in generators.items()
            }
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

    def prepare_source(self) -> None:
        """After a load, make a source start as it would after the passes before. Call this before `begin`."""
        if self.is_resuming and not self.is_stateful:
            with self.keeping_generators(own=True):
                self._framework.prepare_pass(self._source, self.number)

    def begin(self) -> int:
        """Note that a pass starts, and return how many batches to skip before `caught_up`."""
        _left.discard(self)
        self.was_loaded = self.is_resuming and not self.is_stateful
        if self.was_loaded:
            for name, generator in self._generators.items():
                if self._order.get(name) is not None and name not in self._own:
                    self._interrupted[name] = generator.get()
            self.rewind()
        if self.batches and (self.is_resuming or not self.is_repeatable):
            return self.batches - self._taken if self.was_loaded else 0
        if self.batches and not self.is_stateful:
            self._note_leaving()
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
                if name in self._own or state != self._generators[name].get()
            }
        self.batches, self.examples = self.batches + 1, examples
        self._note_reading()

    def end(self) -> None:
        """Note that the source is exhausted, or that the program has said that the pass is over."""
        usual, self._lengths = self._usual_length, [*self._lengths[-1:], 0]
        self._close_pass()
        if self.continued and self.continued.passes == self.passes:
            self._check_continued(usual)

    def end_short(self) -> None:
        """Note that the program is done with a pass before its source is."""
        self._note_leaving()
        self._close_pass()

    def following(self, batches: Iterator[Any]) -> Iterator[Any]:
        """Yield the batches of one pass, and notice if the program drops the iterator before its end."""
        self._latest = token = object()
        try:
            yield from batches
        except GeneratorExit:
            if self._latest is token:
                _left.add(self)
            raise

    @contextlib.contextmanager
    def keeping_generators(self, *, own: bool) -> Iterator[None]:
        """Return a scope whose draws from the global generators, and perhaps the source's own, are undone."""
        generators = [each for name, each in self._generators.items() if own or name not in self._own]
        states = [generator.get() for generator in generators]
        yield
        for generator, state in zip(generators, states, strict=True):
            generator.put(state)

    def _close_pass(self) -> None:
        if self.is_repeatable:
            if self._order:  # The generators order the next pass, so there is no need to find this one.
                self.checksum = self.marks = self.indices = None
            self.examples = None
            self.batches, self._order = 0, {name: generator.get() for name, generator in self._own.items()}

    def parts(self, feed: Any) -> Parts:
        """Describe it for a checkpoint."""
        saved = self
        if self.batches == self._usual_length and not self.is_resuming:
            (saved := copy.copy(self))._close_pass()
        own = Opaque(saved._state, self._restore, self._kind, backup=self._backup)
        children: dict[str, Any] = {"position": own}
        if self.is_stateful:
            children["source"] = Opaque(self._source.state_dict, self._source.load_state_dict)
        for name, generator in {} if self.is_stateful else self._generators.items():
            children[f"order.{name}"] = Opaque(
                functools.partial(saved._order.get, name),
                functools.partial(self._order.__setitem__, name),
                random=True,
                local=generator.local,
            )
        return Parts(children, lambda _: feed)

    @property
    def _usual_length(self) -> int | None:
        """The number of batches after which the program leaves each pass, if it has shown one."""
        is_regular = len(set(self._lengths)) == 1 and self._lengths != [1]
        return (self._lengths[0] or None) if is_regular else None

    def _note_leaving(self) -> None:
        """Note that the program begins a pass before the last has ended."""
        usual, lengths, continued = self._usual_length, self._lengths, self.continued
        if self.batches > 1:
            self._lengths = [*(length for length in lengths[-1:] if length != 1), self.batches]
        elif set(lengths) <= {1}:  # Among longer passes, a single batch is only a look at the data.
            self._lengths = [*lengths[-1:], 1]
        if continued and continued.passes == self.passes:
            continued.taken = self.batches - continued.saved_at
            self._check_continued(usual)
        elif continued:
            self._check_continued(self.batches if continued.taken else self._usual_length)

    def _check_continued(self, length: int | None) -> None:
        """Raise if, with epochs of this length, the pass that a load continued had been over."""
        if (continued := self.continued) is None:
            return
        # A loop that tests its count at the top takes one more batch after its last save.
        if length and length - continued.saved_at in (0, 1) and continued.taken in (None, length):
            self.continued = None
            raise CheckpointError(
                f"shard_batches: this program leaves each pass after {length} batches. Its checkpoint was "
                f"saved at the end of pass {continued.passes}, but the load continued that pass, so the run "
                "has seen other batches than it would have without the interruption. Load that checkpoint "
                "again and call feed.end_pass() next, or resume from a later one to accept the difference."
            )

    def _note_reading(self) -> None:
        if not self.is_repeatable:
            self._taken, self.examples_read = self.batches, self.own_examples or 0

    def _backup(self) -> Callable[[], None]:
        old = vars(self) | {"_order": dict(self._order)}
        return lambda: vars(self).update(old)

    def _state(self) -> dict[str, Any]:
        return {
            "passes": self.passes,
            "batches": self.batches,
            "checksum": self.checksum,
            "examples": self.examples,
            "marks": self.marks,
            "indices": self.indices,
            "seeds": json.dumps(self._seeds),
            "lengths": self._lengths,
        }

    def _restore(self, state: Mapping[str, Any]) -> None:
        if self.has_been_read and state["batches"] < self._taken and not self.is_stateful:
            raise CheckpointError(
                f"The input is to resume after {state['batches']} batches, but its iterator has given "
                f"{self._taken} and cannot go back. Load into a new feed."
            )
        self.passes, self.batches, self.is_resuming = state["passes"], state["batches"], True
        self.checksum = None if self.is_stateful else state["checksum"]
        self.examples, self.marks, self.indices = map(state.get, ("examples", "marks", "indices"))
        self._seeds = json.loads(state.get("seeds", "null"))
        self._lengths = list(state.get("lengths", ()))
        self.continued = _Continued(self.passes, self.batches) if self.batches else None

    @functools.cached_property
    def _own(self) -> Mapping[str, Opaque]:
        return self._framework.generators_of(self._source)

    @functools.cached_property
    def _generators(self) -> Mapping[str, Opaque]:
        return global_generators(self._framework.shuffling_generators()) | dict(self._own)


class Resumable(ABC):
    """A feed that may be part of a checkpoint's state."""

    position: Position

    def __iter__(self) -> Iterator[Any]:
        return self.position.following(self._one_pass())

    @property
    def epoch(self) -> int:
        """The number, from 0, of the pass that has begun or comes next. After a load, start the loop here."""
        return self.position.number

    @abstractmethod
    def _one_pass(self) -> Iterator[Any]:
        """Yield the rest of the current pass."""

    def end_pass(self) -> None:
        """Say, on every rank, that the loop is done with the current pass, so that no load continues it."""
        position = self.position
        if position.can_end_early:
            position.continued = None
            if position.is_resuming:  # Bring the source, and its own generators, to where it was saved.
                with position.keeping_generators(own=False):
                    next(iter(self), None)
            position.end()
