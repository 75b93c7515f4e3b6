"""Making sure that ranks are about to exchange the same thing."""

import zlib
from collections.abc import Sequence

import torch

from distcore import MismatchError
from distcore.allreduce import Peers


def agree(peers: Peers, action: str, remedy: str, flags: Sequence[bool] = ()) -> list[bool]:
    """Raise on all peers unless they name the same action. Return which flags are set on any of them.

    Two layers of one size look alike to a collective, which would mix their weights without complaint.
    """
    tag = zlib.crc32(action.encode())
    mine = torch.tensor([tag, -tag], device="cpu")
    if peers.fastest([mine]).all_reduce([mine], "max")[0].sum():
        raise MismatchError(f"This rank is about to {action}, and another is not. {remedy}")
    if not flags:
        return []
    mine = torch.tensor(flags, dtype=torch.int32, device="cpu")
    return peers.fastest([mine]).all_reduce([mine], "max")[0].bool().tolist()
