"""How the ranks of a job find each other and exchange small JSON values, without any framework."""

import os

from distcore.cluster import environment as env
from distcore.cluster.address import Address
from distcore.cluster.cluster import Cluster
from distcore.cluster.detection import meeting_place
from distcore.cluster.gate import Meeting
from distcore.cluster.star import Star


class Rendezvous(Star):
    """One connection from each rank to rank 0, which listens until all have joined."""

    def __init__(self, cluster: Cluster, timeout: float, token: str = "") -> None:
        place = meeting_place(cluster) if cluster.world_size > 1 else None
        # A job that is known to be on one host needs only loopback.
        interface = os.environ.get(env.INTERFACE) if isinstance(place, Address) else None
        meeting = Meeting(place or "", "ranks", token, interface)
        super().__init__(meeting, cluster.rank, cluster.world_size, timeout)
