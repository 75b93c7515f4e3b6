"""The devices of a job."""

import attrs

MAX_DEVICES_PER_PROCESS = 1024


@attrs.frozen
class Device:
    """One device of a job. Ids count through rank 0's devices, then rank 1's, and so on."""

    id: int
    rank: int
    """The process that owns it."""
    index: int
    """Its position among that process's devices."""
    type: str = "cpu"
    """``"cpu"``, ``"gpu"`` or ``"tpu"``."""
    host: int = 0
    """The machine it is on, counted from 0 in rank order."""

    def __str__(self) -> str:
        return f"{self.type}:{self.id} (rank {self.rank})"
