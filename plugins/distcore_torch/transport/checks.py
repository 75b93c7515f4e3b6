"""Checking that ranks are at the same action, and that they have the same tensors."""

import functools
import math
from collections.abc import Sequence

import torch

from distcore import CommunicationError
from distcore.allreduce import Peers


def require_all(peers: Peers, action: str, remedy: str) -> None:
    """Raise unless all peers name the same action. Two layers of one size look alike to a collective."""
    try:
        with peers.routine():
            peers.compare(action, always=True)
    except CommunicationError as error:
        raise type(error)(f"{error}\nThis rank was about to {action}. {remedy}") from None


def on_any(peers: Peers, flags: Sequence[bool]) -> list[bool]:
    """Return which flags are set on any peer."""
    mine = torch.tensor(flags, dtype=torch.int32, device="cpu")
    return peers.fastest([mine]).all_reduce([mine], "max")[0].bool().tolist() if flags else []


def fingerprint(tensor: torch.Tensor, tolerance: float) -> torch.Tensor:
    """Return a short vector on the tensor's device that depends on each element and on its position.

    The elements are laid out as a square, and each row gives a weighted sum and a norm. The last entry is by
    how much those may differ, since processors of different kinds round differently. Integers may not.
    """
    values = tensor.detach().to_dense()
    values = torch.view_as_real(values.resolve_conj()) if values.is_complex() else values
    is_float = values.is_floating_point()
    dtype = torch.float32 if is_float and values.itemsize < 8 else torch.float64
    side = math.isqrt(values.numel()) + 1
    square = values.new_zeros((side, side), dtype=dtype)
    square.view(-1)[: values.numel()].view(values.shape).copy_(values)
    if is_float:
        square.nan_to_num_(0.5, 1.5, -2.5).clamp_(-1e15, 1e15)
    norms = torch.linalg.vector_norm(square, dim=1)
    sums = square.mul_(_weights(side, square.device)).sum(1)
    return torch.cat([sums, norms, norms.amax(0, keepdim=True) * (tolerance if is_float else 1e-13)])


@functools.lru_cache(256)
def _weights(length: int, device: torch.device) -> torch.Tensor:
    """Return distinct numbers of both signs, none near 0, that are the same on every processor."""
    wave = torch.arange(length, dtype=torch.float64, device="cpu").cos()
    return (wave + wave.sign()).float().to(device)


def differing(peers: Peers, fingerprints: Sequence[torch.Tensor]) -> list[int]:
    """Return the positions of the fingerprints that are not the same on all peers."""
    own = torch.cat([each.cpu().double() for each in fingerprints])
    sent = torch.stack([own, -own])
    bounds = peers.fastest([sent]).all_reduce([sent], "max")[0].split(list(map(len, fingerprints)), 1)
    return [i for i, (most, negated) in enumerate(bounds) if (most + negated).max() > most[-1]]
