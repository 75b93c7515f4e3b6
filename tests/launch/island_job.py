"""One rank of a job without a framework, which reports how it sees the hosts."""

import json
import os
import signal
import sys

import numpy as np

from distcore.cluster import Cluster
from distcore.comm.shm import SharedMemory
from distcore.control.store import RankStore

cluster = Cluster.detect()
store = RankStore(cluster, 60, os.environ.get("DISTCORE_TOKEN", ""))
memory = SharedMemory(cluster.rank, cluster.world_size, store.exchange, 60)
island = [rank for rank, host in enumerate(memory.host_of) if host == memory.host_of[cluster.rank]]
# More than /dev/shm holds.
values = np.full(10_000_000 if "--large" in sys.argv else 1, 10**cluster.rank)
if channel := memory.channel(island, 0):
    channel.all_reduce([values], [values], "int64", "sum")
report = {
    "hosts": memory.host_of,
    "address": store.host,
    "sum": channel and int(values[-1]),
    "spans": memory.channel(range(cluster.world_size), 0) is not None,
    "reason": memory.reason,
}
reports = store.exchange(report)
if cluster.rank == 0:
    print(json.dumps({key: [each[key] for each in reports] for key in report}), flush=True)
if "--die" in sys.argv:
    store.exchange(None)
    os.kill(os.getpid(), signal.SIGKILL)
