"""Handing the examples of a batch between the ranks that have each loaded a share of them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from distcore import collectives
from distcore.allreduce.transports import Auto
from distcore.backend.training import Training
from distcore.collectives.operands import Operands
from distcore.tensors import TensorOps, parcels


def pack_examples(ops: TensorOps, loaded: Any) -> np.ndarray | str:
    """Return a list of examples as bytes for `exchange_examples`, or why it cannot be sent."""
    if type(loaded) is not list:
        return "the dataset does not give a list of examples"
    try:
        return parcels.pack(ops, loaded)
    except parcels.Unsendable as error:
        return str(error)


def exchange_examples(
    training: Training, ops: TensorOps, packed: np.ndarray, sizes: Sequence[int]
) -> list[Any]:
    """Return the examples of all shares of a batch, in tensors of `ops`. `sizes` are all ranks' bytes."""
    arrived = parcels_of_shares(training, packed, sizes)
    return [each for parcel in arrived.values() for each in parcels.unpack(ops, parcel)]


def parcels_of_shares(training: Training, parcel: np.ndarray, sizes: Sequence[int]) -> dict[int, np.ndarray]:
    """Gather packed examples from one rank per batch shard. `sizes` are all ranks' byte counts."""
    network, senders = training.network, sorted(set(training.first_ranks()))
    mine = Operands(training.ops, "shard_batches", parcel if network.rank in senders else parcel[:0])
    joined = collectives.all_gather(network.world(), mine, Auto(), 0)
    ends = np.cumsum([sizes[rank] for rank in senders])
    return dict(zip(senders, np.split(joined, ends[:-1]), strict=True))
