"""Who takes part in a job."""

import os
from collections.abc import Mapping

import attrs

from distcore.cluster import environment as env
from distcore.cluster.address import Address
from distcore.errors import ClusterError


def _to_address(value: Address | str | None) -> Address | None:
    return Address.parse(value) if isinstance(value, str) else value


@attrs.frozen(kw_only=True)
class Cluster:
    """The processes of a job and this one's place among them. The default is a one-process job."""

    rank: int = 0
    world_size: int = 1
    local_rank: int = attrs.Factory(lambda self: self.rank, takes_self=True)
    """This process's position among those on its host."""
    local_world_size: int = attrs.Factory(lambda self: self.world_size, takes_self=True)
    coordinator: Address | None = attrs.field(default=None, converter=_to_address)
    """Where rank 0 listens for the others at start-up."""

    def __attrs_post_init__(self) -> None:
        if not 0 <= self.rank < self.world_size:
            raise ClusterError(
                f"rank is {self.rank} and world_size is {self.world_size}. "
                "A job has at least one process, and its ranks run from 0 to world_size - 1."
            )
        if not 0 <= self.local_rank < self.local_world_size <= self.world_size:
            raise ClusterError(
                f"local_rank is {self.local_rank}, local_world_size is {self.local_world_size} and "
                f"world_size is {self.world_size}. Keep 0 <= local_rank < local_world_size <= world_size."
            )
        if self.world_size > 1 and self.coordinator is None:
            raise ClusterError(
                f"A job of {self.world_size} processes needs a coordinator. "
                f"Set {env.COORDINATOR} to a HOST:PORT on rank 0's machine."
            )

    @classmethod
    def detect(cls, environ: Mapping[str, str] | None = None) -> "Cluster":
        """Read the job from environment variables. Without any, it is a one-process job."""
        environ = os.environ if environ is None else environ
        fields = {
            "rank": env.RANK,
            "world_size": env.WORLD_SIZE,
            "local_rank": env.LOCAL_RANK,
            "local_world_size": env.LOCAL_WORLD_SIZE,
        }
        found = {
            f: count for f, name in fields.items() if (count := env.read_count(environ, name)) is not None
        }
        if found and not {"rank", "world_size"} <= found.keys():
            raise ClusterError(
                f"Set both {env.RANK} and {env.WORLD_SIZE}, or start the job with `distcore run`."
            )
        try:
            return cls(coordinator=environ.get(env.COORDINATOR) or None, **found)
        except ClusterError as error:
            names = [name for name in (*fields.values(), env.COORDINATOR) if environ.get(name)]
            raise ClusterError(f"{error} (Read from {', '.join(names)}.)") from None

    def to_environ(self) -> dict[str, str]:
        """Return the variables from which `detect` reads this cluster."""
        values = {
            env.RANK: self.rank,
            env.WORLD_SIZE: self.world_size,
            env.LOCAL_RANK: self.local_rank,
            env.LOCAL_WORLD_SIZE: self.local_world_size,
            env.COORDINATOR: self.coordinator,
        }
        return {name: str(value) for name, value in values.items() if value is not None}
