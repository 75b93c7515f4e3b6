"""Naming what the ranks are about to exchange, for the core's check of their calls."""

from collections.abc import Sequence

import torch

from distcore import CommunicationError
from distcore.allreduce import Peers


def require_all(peers: Peers, action: str, remedy: str) -> None:
    """Raise unless all peers name the same action. Two layers of one size look alike to a collective."""
    try:
        peers.compare(action, always=True)
    except CommunicationError as error:
        raise type(error)(f"{error}\nThis rank was about to {action}. {remedy}") from None


def on_any(peers: Peers, flags: Sequence[bool]) -> list[bool]:
    """Return which flags are set on any peer."""
    mine = torch.tensor(flags, dtype=torch.int32, device="cpu")
    return peers.fastest([mine]).all_reduce([mine], "max")[0].bool().tolist() if flags else []
