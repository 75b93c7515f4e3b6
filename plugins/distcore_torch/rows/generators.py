"""Giving all ranks the same global generators at a model's call, usually without an exchange.

Sharding the batch has just aligned them, and they part again only if some ranks draw alone. Where exchanges
are slow, a program that has not done so in its first calls is trusted, and checked afterwards.
"""

import contextlib
from collections.abc import Iterator

import torch
import xxhash

from distcore.backend import Training
from distcore.backend.draws import HOST
from distcore_torch import _private
from distcore_torch.rows import scalars, streams
from distcore_torch.rows.group import RowGroup

_CALLS_BEFORE_TRUST = 3


class CallAlignment:
    """One model's."""

    def __init__(self, training: Training, group: RowGroup) -> None:
        self._training, self._group = training, group
        self._may_trust = True
        self._calls = self._polls = 0
        self._drew_on_host = False
        """Whether Python's or NumPy's generator has moved in a call, perhaps by another thread's draw."""

    @contextlib.contextmanager
    def around(self) -> Iterator[None]:
        """Return the scope of a call that all ranks make."""
        world, alignment = self._training.network.world(), self._training.alignment
        if not (self._may_trust and world.predicts and world.can_compare):
            self._training.align_generators()
            yield
            return
        is_trusted = self._calls >= _CALLS_BEFORE_TRUST and alignment.polls != self._polls
        try:
            with self._trusting() if is_trusted else self._learning():
                yield
        finally:
            self._polls = alignment.polls

    @contextlib.contextmanager
    def _learning(self) -> Iterator[None]:
        alignment = self._training.alignment
        repairs = alignment.repairs
        said = alignment.poll("aligning the random generators", self._drew_on_host)
        self._may_trust = not (said or self._drew_on_host or alignment.repairs != repairs)
        self._calls += 1
        before = host_states()
        yield
        self._drew_on_host |= before != host_states()

    @contextlib.contextmanager
    def _trusting(self) -> Iterator[None]:
        """Draws for rows may differ anyway, unless several ranks have those rows."""
        before, draws = _digest(), streams.common_draws
        yield
        if draws != streams.common_draws or (self._group.copies.size > 1 and before != _digest()):
            self._group.operands.note_scalars({scalars.GENERATORS: [before]})


def host_states() -> list[bytes]:
    """Return the states of Python's and NumPy's global generators."""
    return [generator.get() for generator in HOST.values()]


def _digest() -> int:
    with _private.unseen(), _private.outside_transforms():
        return xxhash.xxh3_64_intdigest(torch.default_generator.get_state().numpy().data)
