"""Which buckets leave while a backward pass is still running, and in which order.

Ranks do not compare these launches. They all follow the schedule that earlier passes predict, each as far as
it has the gradients, and catch up with each other at the end.

NCCL needs more: one order for all that a rank launches, on whichever communicator. So on GPUs each bucket has
a place among the pass's other collectives, and leaves there with those of its gradients that have come.
"""

import itertools
from collections.abc import Sequence

import torch

from distcore.backend import Predictor, fill_buckets
from distcore_torch.models.slots import Slot
from distcore_torch.parallel.data.negotiation import DENSE, NEVER, Table

BUCKET_BYTES = 8 << 20

Bucket = tuple[int, ...]
"""The positions of gradients that are averaged together."""
Schedule = tuple[tuple[int, Bucket], ...]
"""Buckets with their places."""

_KEPT = 64


def buckets_of(table: Table, slots: Sequence[Slot], shards: Sequence[torch.Tensor]) -> list[Bucket]:
    """Divide each model's dense gradients into buckets, from its last parameter to its first.

    The order of a sum depends on the bucket, so this must not depend on earlier passes: a resumed run has
    none. A deferred gradient is in no bucket.
    """
    is_dense = (table.layout == 0) | (table.layout == DENSE)
    positions = ((table.trainable == 1) & (table.lost == 0) & is_dense).nonzero()[0][::-1].tolist()
    return [
        tuple(bucket)
        for _, own in itertools.groupby(positions, lambda i: slots[i].model)
        for bucket in fill_buckets(
            ((i, shards[i].nbytes) for i in own if not slots[i].reduction.defer), BUCKET_BYTES
        )
    ]


class Schedules:
    """Those of one reducer. A program may have several kinds of pass, as a GAN does."""

    def __init__(self) -> None:
        self.expected: Schedule = ()
        self._predictor = Predictor()
        self._known: dict[int | None, Schedule] = {}

    def record(self, table: Table, buckets: Sequence[Bucket]) -> None:
        """Learn from a pass on which all ranks have agreed."""
        turn, place = table.turn.tolist(), table.place.tolist()
        turns = sorted((max(turn[i] for i in bucket), bucket) for bucket in buckets)
        schedule = tuple((max(place[i] for i in bucket), bucket) for last, bucket in turns if last < NEVER)
        if len(self._known) == _KEPT:
            self._known.clear()
        self._known[digest := hash(schedule) % 2**64] = schedule
        self._predictor.record(digest)
        self.expected = self._known.get(self._predictor.expected, schedule)
