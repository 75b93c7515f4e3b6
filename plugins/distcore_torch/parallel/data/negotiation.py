"""How ranks agree on which gradients to average, in one exchange at the end of a backward pass.

Each rank fills in a table. Usually all have the same, which one comparison of checksums shows. Otherwise they
take the maximum. So they run the same collectives even if they used different parameters.
"""

from collections.abc import Mapping

import numpy as np
import torch
import xxhash

from distcore.allreduce import Peers

DENSE = 1000
"""A sparse layout is its number of sparse dimensions, so a dense gradient on any rank wins."""
NEVER = 2**31 - 1
"""The turn of a gradient that the pass has not made."""


class Table:
    """Rows with an entry for each parameter, and a few numbers for the whole pass.

    Attributes:
        changed: Whether the gradient holds something that is not averaged yet.
        layout: That of the gradient, or 0 if there is none.
        lost: Whether the parameter has been collected, which happens at another time on each rank.
        trainable: Whether it asks for a gradient.
        turn: When the pass made a dense gradient for it.
        place: How far the pass's other collectives had come by then. See `Round.advance`.
        sent: Whether a bucket has left with the gradient.
        missed: Whether a bucket has left without it.
        late: Whether the pass made the gradient, or added to it, after its bucket had left.
        launched: How many buckets have left.
        compares: Whether the replicas are to be compared.
        failed: One more than the place of a rank whose pass has failed.
    """

    def __init__(self, parameters: int) -> None:
        self._values = np.zeros(9 * parameters + 3, np.int32)
        rows = self._values[:-3].reshape(9, parameters)
        self.changed, self.layout, self.lost, self.trainable, self.turn, self.place = rows[:6]
        self.sent, self.missed, self.late = rows[6:]
        self.launched, self.compares, self.failed = np.split(self._values[-3:], 3)
        self.turn[:] = NEVER

    def note_layouts(self, gradients: Mapping[int, torch.Tensor]) -> None:
        """Fill in `layout`, given the gradients by position."""
        self.layout[list(gradients)] = [g.sparse_dim() if g.is_sparse else DENSE for g in gradients.values()]

    def checksum(self) -> int:
        return xxhash.xxh3_64_intdigest(self._values.data)

    def combine(self, peers: Peers) -> None:
        """Take the maximum over the ranks. It runs on the CPU, so that reading it waits for no GPU."""
        mine = torch.from_numpy(self._values)
        self._values[:] = peers.fastest([mine]).all_reduce([mine], "max")[0].numpy()

    def left_out(self) -> list[int]:
        """Return the positions for which a bucket has nothing to average, so that its result is dropped."""
        return np.flatnonzero((self.missed == 1) & ((self.lost == 1) | (self.sent == 0))).tolist()

    def due(self) -> dict[int, int]:
        """Return the layout of each gradient that is to be averaged, by position."""
        positions = np.flatnonzero((self.changed == 1) & (self.lost == 0) & (self.layout > 0))
        return dict(zip(positions.tolist(), self.layout[positions].tolist(), strict=True))
