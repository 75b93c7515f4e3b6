"""How the ranks of a job find each other and exchange small JSON values, without any framework."""

import os

from distcore.cluster.cluster import Cluster
from distcore.cluster.gate import Meeting
from distcore.cluster.interfaces import INTERFACE
from distcore.cluster.star import Star


class Rendezvous(Star):
    """One connection from each rank to rank 0, which listens until all have joined."""

    def __init__(self, cluster: Cluster, timeout: float, token: str = "") -> None:
        meeting = Meeting(cluster.coordinator or "", "ranks", token, os.environ.get(INTERFACE))
        super().__init__(meeting, cluster.rank, cluster.world_size, timeout)
