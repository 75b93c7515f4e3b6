"""Checking that an ordinary tensor that meets a batch is the same on every rank.

An unseeded ``torch.randn`` at the top of a program is not, and each rank's rows would get other weights. A
tensor is compared once, and again after it has changed. A place in the program that brings a new or changed
tensor every time is compared twice and then trusted, so a steady training step has no such exchange.
"""

import sys
import weakref
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from distcore import ArgumentError
from distcore.allreduce import Peers
from distcore_torch import _private
from distcore_torch._private import untraced
from distcore_torch.models.slots import SLOTS
from distcore_torch.rows.scope import now

_SAMPLE = 1 << 16
_MOST_AT_ONE_PLACE = 64
"""This ends the comparisons in a program that makes a tensor in each step, and keeps them all."""
_TOLERANCE = 1e-5
"""Processors of different kinds may round the same computation differently."""
_FRAMEWORK = ("torch", "distcore", "distcore_torch")
_DIFFERS = (
    "A tensor of shape {} is used with a batch, but differs between the ranks. Seed the generator before "
    "making it, pass it through rt.broadcast, or register it as a buffer of a distributed model. If it is "
    "meant to differ, use it inside rt.per_rank()."
)


class Operands:
    """The tensors that one group of ranks has compared."""

    def __init__(self, peers: Peers, copies: Peers) -> None:
        self._peers, self._copies = peers, copies
        self._versions = WeakIdKeyDictionary()
        self._places: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
        """By watched module and place, the tensors compared there and their versions. None once trusted."""

    def check(self, tensor: Any, result: Tensor | None = None) -> None:
        """Raise on all ranks if a tensor is due to be compared, and differs.

        Given a `result` that was computed from it, this waits until a backward pass reaches that. One rank
        may compute on the whole batch's values alone, but all run the backward pass.
        """
        if type(tensor) not in (Tensor, torch.nn.Parameter) or tensor in SLOTS:
            return
        with _private.unseen():
            base = _private.viewed(tensor)
            if type(base) not in (Tensor, torch.nn.Parameter) or base in SLOTS:
                return
            if self._versions.get(base) == _private.version(base) or not self._can_compare(tensor):
                return
            places = self._places.setdefault(now.watch.module if now.watch else self, {})
            groups = (self._peers,) if now.in_model else (self._peers, self._copies)
            if places.setdefault(place := _calling_place(), []) is None:
                self._versions[base] = _private.version(base)
            elif result is None:
                self._compare(tensor, groups, places, place)
            else:
                result.register_hook(lambda gradient: self._compare(tensor, groups, places, place))

    @untraced
    def _compare(self, tensor: Tensor, groups: tuple[Peers, ...], places: dict[Any, Any], place: Any) -> None:
        base = _private.viewed(tensor)
        if (earlier := places[place]) is not None:
            # Ranks free tensors at different times, so they agree on this in the same exchange.
            is_renewed = any((each := old()) is None or _private.version(each) != v for old, v in earlier)
            for peers in groups:
                is_renewed = compare(peers, tensor, _DIFFERS, is_renewed)
            earlier.append((weakref.ref(base), _private.version(base)))
            if is_renewed or len(earlier) == _MOST_AT_ONE_PLACE:
                places[place] = None
        self._versions[base] = _private.version(base)

    def _can_compare(self, tensor: Tensor) -> bool:
        is_dense = tensor.layout is torch.strided and not (tensor.is_meta or tensor.is_nested)
        is_forward = _private.backward_id() < 0 and not _private.is_in_transform()
        return is_dense and is_forward and (self._peers.can_compare or self._copies.can_compare)


def compare(peers: Peers, tensor: Tensor, problem: str, flag: bool = False) -> bool:
    """Raise on all peers unless they have the same tensor. Return whether any of them sets the flag."""
    said = peers.poll("comparing a tensor that meets a batch", [flag, *_fingerprint(tensor)])
    if not said:
        return flag
    flags, sizes, sums, norms = np.array(said).T
    tolerance = _TOLERANCE if tensor.is_floating_point() or tensor.is_complex() else 1e-12
    if np.ptp(sizes) or max(np.ptp(sums), np.ptp(norms)) > tolerance * norms.max():
        raise ArgumentError(problem.format(tuple(tensor.shape)))
    return bool(flags.any())


def _fingerprint(tensor: Tensor) -> tuple[int, float, float]:
    """Return the size, and a sum and the norm of a sample. The sum has weights, which tell orders apart."""
    values = tensor.detach().to_dense().flatten()[:: tensor.numel() // _SAMPLE | 1].cpu()
    values = torch.view_as_real(values.resolve_conj()).flatten() if values.is_complex() else values
    values = values.double().nan_to_num(0.5, 1.5, -2.5).clamp(-1e100, 1e100)
    weights = torch.arange(len(values), dtype=torch.float64, device="cpu").cos()
    return tensor.numel(), float(values @ weights), float(values.norm())


def _calling_place() -> tuple[str, int, int]:
    """Return the instruction that called PyTorch, in the program or in a library of models."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in _FRAMEWORK:
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_code.co_firstlineno, frame.f_lasti
