"""The tensors and numbers that a group of ranks compares in one exchange."""

from collections.abc import Callable, Sequence
from typing import Any

from distcore.allreduce import Peers
from distcore_torch.rows import operands, scalars


class Comparison:
    """If all ranks have one `checksum`, nothing differs. Otherwise they all call `run`."""

    wider: Callable[[str, int], bool] | None = None
    """An exchange among more ranks, which compares the checksum too. See `RowGroup.take_comparison`."""

    def __init__(self, notes: Sequence[Any] = (), tensors: Sequence[operands.Operand] = ()) -> None:
        self._notes, self._tensors = list(notes), tensors
        self.checksum = scalars.checksum(self._notes) ^ operands.checksum(tensors)

    def agrees(self, peers: Peers, name: str, more: int = 0) -> bool:
        """Return whether all ranks have one checksum, and the same 64 bits `more`."""
        checksum = self.checksum ^ more
        return (self.wider is not None and self.wider(name, checksum)) or peers.agrees(name, checksum)

    def run(self, peers: Peers) -> None:
        """Raise if anything differs by more than rounding."""
        scalars.compare(peers, self._notes)
        operands.compare(peers, self._tensors)
