"""Checking that an ordinary tensor that meets a batch is the same on every rank.

An unseeded ``torch.randn`` at the top of a program is not, and each rank's rows would get other weights. The
first tensor of each source line is compared at once. Of later ones only a fingerprint is noted, and a
checksum of those travels with the next exchange that ranks wait for: one of rows, such as the loss's sum, or
the one that ends a backward pass. What none has carried is compared before an optimizer's step, or at the
next batch.
"""

import collections
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
import xxhash
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from distcore import ArgumentError
from distcore.allreduce import Peers
from distcore.backend import calling_line
from distcore_torch import _private
from distcore_torch._private import untraced
from distcore_torch.models.slots import SLOTS
from distcore_torch.rows import scalars, scope, writes
from distcore_torch.rows.history import PROGRAM, History
from distcore_torch.rows.scope import now
from distcore_torch.transport.checks import differing, fingerprint

_TOLERANCE = 1e-5
_LARGE = 1 << 16
"""The fingerprint of a tensor with more elements is kept for as long as its memory stays the same."""
_MOST_WAITING = 1024
_RECENT_PASSES = 4
"""For so many backward passes after per-rank code, a term may be of a rank's own rows."""
_DIFFERS = (
    "A tensor of shape {shape} is used with a batch at {line}, but differs between the ranks. Seed the "
    "generator before making it, pass it through rt.broadcast, or register it as a buffer of a distributed "
    "model. If it is meant to differ, use it inside rt.per_rank()."
)
_TERM_DIFFERS = (
    "A term of shape {shape} is combined with a result of the whole batch at {line}, but differs between the "
    "ranks, or only some have it. Give its factors and its noise the same values on all ranks. If it is "
    "meant to differ, add it inside rt.per_rank()."
)


class Operand(NamedTuple):
    """What a tensor was when it met a batch."""

    shape: tuple[int, ...]
    fingerprint: Tensor
    line: str
    is_term: bool = False
    """Whether it has a gradient, and met only a result of the whole batch, as a penalty on weights does."""
    is_own: bool = False
    """Whether it may come from this rank's own rows. No rank's terms are compared then."""

    @classmethod
    def of(cls, tensor: Tensor, line: str = "") -> "Operand":
        with _private.unseen():
            return cls(tuple(tensor.shape), fingerprint(tensor, _TOLERANCE), line)


class Operands:
    """The tensors and numbers that have met the batches of one group of ranks."""

    _all_uses: ClassVar[int] = 0

    def __init__(self, peers: Peers, copies: Peers) -> None:
        self._uses = 0
        self._waiting: dict[Peers, list[Operand]] = {each: [] for each in (peers, copies) if each.size > 1}
        self._scalars = {each: scalars.Scalars() for each in self._waiting}
        self._copies = copies
        self._lines: set[str] = set()
        self._large = WeakIdKeyDictionary()
        self._recent: dict[tuple[int, bool], tuple[weakref.ref[Tensor], Any]] = {}
        """The waiting tensors and their states, since each block of a model may get the same mask."""
        self._own_rows_uses = collections.deque([scope.own_rows_uses], _RECENT_PASSES + 1)
        """Their number at each of the latest backward passes."""

    def note_use(self) -> None:
        """Count an operation on one of the group's batches, or a call of one of its models."""
        self._uses += 1
        Operands._all_uses += 1

    def note_pass(self) -> None:
        """Count a backward pass that is about to begin."""
        self._own_rows_uses.append(scope.own_rows_uses)

    def uses_elsewhere(self) -> int:
        """Return how many of those all other groups have had."""
        return Operands._all_uses - self._uses

    def check(self, tensor: Any) -> None:
        """Have a tensor compared between the ranks. All of them must call this."""
        if _private.backward_id() < 0 and any(peers.can_compare for peers in self._waiting):
            line = self._note(tensor, now.in_model)
            if line and (line not in self._lines or max(map(len, self._waiting.values())) > _MOST_WAITING):
                self._lines.add(line)
                self.compare()

    def check_in_backward(self, tensor: Tensor, result: Tensor, is_term: bool = False) -> None:
        """Do the same if a backward pass reaches a result of the tensor. One rank may compute that alone."""
        line, in_model = calling_line(), now.in_model
        is_own = scope.own_rows_uses != self._own_rows_uses[0]

        @untraced
        def note(gradient: Tensor) -> None:
            if not is_term:
                self._note(tensor, in_model, line)
            elif may_differ(tensor):
                term = Operand((), torch.empty(0, device="cpu"), line) if is_own else Operand.of(tensor, line)
                for waiting in self._lists(in_model):
                    waiting.append(term._replace(is_term=True, is_own=is_own))

        result.register_hook(note)

    def note_scalars(
        self, by_line: Mapping[str, Sequence[float]], optimizer: str = "", among: Peers | None = None
    ) -> None:
        """Have numbers compared in a later exchange. Another thread's are not, since it keeps no pace."""
        for peers, noted in self._scalars.items():
            for line, values in by_line.items() if among in (None, peers) and peers.can_compare else ():
                noted.add(line, values, optimizer)
        for line, values in by_line.items() if now.watch else ():
            now.watch.numbers.add(line, values, optimizer)  # type: ignore[union-attr]

    def note_again(self, numbers: scalars.Remembered) -> None:
        """Do the same for those of a watched call, when a later one has used them unseen."""
        for peers, noted in self._scalars.items():
            if peers.can_compare:
                noted.repeat(numbers)

    def note_history(self, history: History) -> None:
        """Do the same for the history of a value that all ranks are about to combine."""
        self.note_scalars({scalars.HISTORIES: [PROGRAM.steps_of(history)]})

    def note_scalars_in_backward(self, by_line: Mapping[str, Sequence[Any]], result: Tensor) -> None:
        """Do the same if a backward pass reaches their result. A number for the log may well differ."""

        @untraced
        def note(gradient: Tensor) -> None:
            self.note_scalars(by_line)

        result.register_hook(note)

    def take_scalars(self, peers: Peers) -> list[Any]:
        """Return the numbers that these ranks have yet to compare, and leave that to the caller."""
        if not (peers in self._scalars and peers.can_compare):
            return []
        self.note_current_history(peers)
        return self._scalars[peers].take()

    def note_current_history(self, peers: Peers) -> None:
        """Have the history of the running operation compared, at an exchange among these ranks."""
        if now.history and (steps := PROGRAM.steps_of(now.history)):
            self._scalars[peers].add(scalars.HISTORIES, [steps], "")

    def compare_scalars(self, *among: Peers) -> None:
        """Compare the numbers, by default among all ranks, in an exchange that all of them must make."""
        for peers, notes in [(each, self.take_scalars(each)) for each in among or self._scalars]:
            if peers in self._scalars and peers.can_compare:
                scalars.compare(peers, notes)

    def take(self, peers: Peers) -> list[Operand]:
        """Return what these ranks have yet to compare, and leave that to the caller."""
        if not (self._waiting.get(peers) and peers.can_compare):
            return []
        self._recent.clear()
        taken, self._waiting[peers] = self._waiting[peers], []
        return taken

    def checksum(self, peers: Peers) -> int:
        """Return that of the numbers and tensors that these ranks have yet to compare."""
        return scalars.checksum(self._scalars[peers].notes()) ^ checksum(self._waiting[peers])

    def compare(self, *among: Peers) -> None:
        """Compare what is waiting, by default among all ranks, in an exchange of its own."""
        for peers, operands in [(each, self.take(each)) for each in among or self._waiting]:
            if operands:
                compare(peers, operands)

    def _lists(self, in_model: bool) -> list[list[Operand]]:
        """In a model, copies may differ."""
        return [each for peers, each in self._waiting.items() if not (in_model and peers is self._copies)]

    def _note(self, tensor: Any, in_model: bool, line: str = "") -> str | None:
        """Return the source line, unless the tensor needs no comparison."""
        lists = self._lists(in_model)
        if not (lists and getattr(tensor, "has_constants", True)):
            return None
        with _private.unseen():
            if not may_differ(tensor) or not may_differ(base := _private.viewed(tensor)):
                return None
            state, known = writes.state_of(tensor), self._recent.get((id(tensor), in_model))
            if (
                known
                and known[0]() is tensor
                and known[1] == state
                and (in_model or writes.is_on_host(tensor))
            ):
                return None
            self._recent[id(tensor), in_model] = weakref.ref(tensor), state
            if tensor.numel() > _LARGE and writes.is_on_host(tensor):
                layout = state[1], tensor.dtype, tensor.shape, tensor.stride()
                if self._large.get(base, (None,))[0] != layout:
                    self._large[base] = layout, Operand.of(tensor)
                operand = self._large[base][1]
            else:
                operand = Operand.of(tensor)
        operand = operand._replace(line=line or calling_line())
        for waiting in lists:
            waiting.append(operand)
        return operand.line


def may_differ(tensor: Any) -> bool:
    """Distributed parameters are compared by their reducer, and no subclass but `Total` is whole here."""
    if type(tensor) not in (Tensor, torch.nn.Parameter) and not hasattr(type(tensor), "has_constants"):
        return False
    has_values = tensor.layout is torch.strided and not (tensor.is_meta or tensor.is_nested)
    return has_values and not (tensor in SLOTS or tensor.is_quantized or _private.is_in_transform())


def checksum(operands: Sequence[Operand]) -> int:
    """Return 64 bits that depend on the shapes and the fingerprints, or 0 if there are none."""
    operands = [each for each in operands if not each.is_own]
    state = xxhash.xxh3_64(repr([each.shape for each in operands]).encode())
    for each in operands:
        state.update(each.fingerprint.cpu().numpy().data)
    return state.intdigest() if operands else 0


def compare(peers: Peers, operands: Sequence[Operand], problem: str = _DIFFERS) -> None:
    """Raise on all peers unless their operands are the same, apart from rounding."""
    mine = [[each.shape, len(each.fingerprint), each.line, each.is_term] for each in operands]
    has_own = any(each.is_own for each in operands)
    said = peers.poll("comparing the tensors that met a batch", [checksum(operands), mine, has_own])
    if not said:
        return
    if any(theirs[2] for theirs in said):
        compare(peers, [each for each in operands if not each.is_term], problem)
        return
    lists = [theirs[1] for theirs in said]
    longest = max(lists, key=len)
    places = [
        i
        for i, ours in enumerate(longest)
        if any(i >= len(each) or each[i][:2] != ours[:2] for each in lists)
    ]
    if places := places or differing(peers, [each.fingerprint for each in operands]):
        shape, _, line, is_term = longest[places[0]]
        raise ArgumentError((_TERM_DIFFERS if is_term else problem).format(shape=tuple(shape), line=line))
