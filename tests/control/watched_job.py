"""Ranks with a watchdog and no framework. A bare lock stands for a call that cannot be interrupted."""

import hashlib
import os
import signal
import sys
import threading
import time

from distcore import activity
from distcore.cluster import Cluster
from distcore.control.messenger import Messenger
from distcore.control.store import RankStore
from distcore.control.watchdog import Watchdog
from distcore.errors import CommunicationError

TIMEOUT = 4
LOCK = threading.Lock()
native_wait = LOCK.acquire  # Under another name, the watchdog does not know it for a lock.


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def stuck(rank, watchdog):
    if rank == 0:
        die()
    native_wait()


def spinning(rank, watchdog):
    """A long hash keeps a core busy without Python, as a GPU's driver does while it waits."""
    watchdog.stalls.spins = True
    if rank == 0:
        die()
    hashlib.pbkdf2_hmac("sha512", b"", b"", 1 << 30)


def saving(rank, watchdog):
    if rank == 0:
        die()
    try:
        raise RuntimeError("connection reset")
    except RuntimeError:
        native_wait(timeout=7)


def deadlock(rank, watchdog):
    with activity.Span(0, ["broadcast", "barrier"][rank]):
        native_wait()


def chain(rank, watchdog):
    """Rank 0 waits for rank 1, which waits for rank 2. Rank 3 has nothing to do with it."""
    if rank < 2:
        time.sleep(rank)
        with activity.Span(0, "barrier", ranks=(rank, rank + 1)):
            native_wait()
    time.sleep(3 * TIMEOUT)


def bystander(rank, watchdog):
    """Rank 1 waits for rank 2, while rank 0 goes from one short wait to the next."""
    if rank == 1:
        with activity.Span(0, "barrier", ranks=(1, 2)):
            native_wait()
    for _ in range(20 * TIMEOUT * (rank == 0)):
        with activity.Span(0, "all_reduce"):
            native_wait(timeout=0.1)
    time.sleep(3 * TIMEOUT * (rank == 2))


def queue(rank, watchdog):
    """Ranks 0 and 1 wait for rank 2, one from a little later."""
    time.sleep([0, 0.6, 3 * TIMEOUT][rank])
    watchdog.reduce(None, len)


def loop(rank, watchdog):
    """Every look finds it idle, on one line, in a native wait."""
    for _ in range(3 * TIMEOUT):
        native_wait(timeout=0.7)


def compiling(rank, watchdog):
    def work():
        data, end = bytes(1 << 20), time.monotonic() + 2 * TIMEOUT
        while time.monotonic() < end:
            until = time.thread_time() + 0.01
            while time.thread_time() < until:
                hashlib.sha256(data)
            time.sleep(0.04)
        LOCK.release()

    if rank:
        threading.Thread(target=work).start()
        native_wait()


def blind_hub(rank, watchdog):
    """Rank 0, through which exchanges go, is stopped when rank 2 dies."""
    if rank == 0:
        os.kill(os.getpid(), signal.SIGSTOP)
    if rank == 2:
        time.sleep(1)
        die()
    try:
        watchdog.reduce(None, len)
    except CommunicationError as error:
        print(error, file=sys.stderr)


def main(name, timeout):
    def resources():
        return threading.active_count(), len(os.listdir("/proc/self/fd"))

    native_wait()
    before, cluster = resources(), Cluster.detect()
    store = RankStore(cluster, 300)
    messenger = Messenger(store, 300)
    watchdog = Watchdog(store, messenger, float(timeout))
    watchdog.stalls.starting = False
    watchdog.reduce(None, len)
    globals()[name](cluster.rank, watchdog)
    watchdog.close()
    messenger.close()
    store.close()
    time.sleep(0.2)
    assert resources() == before


if __name__ == "__main__":
    main(*sys.argv[1:])
