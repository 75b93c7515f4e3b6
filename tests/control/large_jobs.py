"""Faults in a job so large that not all ranks are neighbours. Each rank prints its error and warnings."""

import os
import signal
import sys
import time

from harmless_jobs import OneHost

import distcore as dc
from distcore.backend import discovery

SIZE, VICTIM, TIMEOUT = 20, 10, 16


def straggler(rt):
    if rt.rank == VICTIM:
        time.sleep(2 * TIMEOUT)
    rt.barrier()


def early_exit(rt):
    if rt.rank != VICTIM:
        rt.barrier()


def deadlock(rt):
    rt.start_all_reduce(1).wait()
    rt.start_all_reduce(1).wait() if rt.rank == VICTIM else rt.all_reduce(1)


def main(name):
    registry, address = discovery.discover(), dc.Address.free()
    discovery.discover, discovery.load = lambda: registry, lambda info: OneHost
    for rank in range(SIZE):
        if not os.fork():
            signal.alarm(120)
            cluster = dc.Cluster(rank=rank, world_size=SIZE, coordinator=address)
            try:
                with dc.init("numpy", cluster=cluster, timeout=TIMEOUT) as rt:
                    globals()[name](rt)
            except dc.CommunicationError as error:
                os.write(1, f"{type(error).__name__}: {str(error).splitlines()[0]}\n".encode())
            return
    for _ in range(SIZE):
        os.wait()


if __name__ == "__main__":
    main(sys.argv[1])
