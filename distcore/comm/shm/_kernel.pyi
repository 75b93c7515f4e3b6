from numpy.typing import NDArray

from distcore.comm.shm.channel import Channel

BYTES_PER_RANK: int
MAX_RANKS: int

class Segment:
    """A mapped segment. It takes over the descriptor, which must be this process's only one of the file."""

    def __init__(
        self, descriptor: int, ranks: tuple[int, ...], index: int, timeout: float, short_of_cores: bool, /
    ) -> None: ...
    def channel(self, indices: tuple[int, ...], lane: int, /) -> Channel: ...
    def close(self) -> None: ...

def reduce_rows(rows: NDArray, count: int, dtype: str, op: str, vector: bool, /) -> bytes:
    """The arithmetic alone, with or without the processor's optional vector instructions."""
