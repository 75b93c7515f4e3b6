"""Telling a wait in a native library, which may be a collective, from one on Python's own locks."""

import queue
import threading
import time

import pytest

from distcore.control import main_thread


def acquires(lock, box):
    lock.acquire(timeout=60)


def enters(lock, box):
    with lock:
        pass


def gets(lock, box):
    box.get(timeout=min({"a": 60}.get("a"), 60))


def calls_a_library(lock, box):
    wait = lock.acquire  # Under another name, nothing shows it to be a lock.
    wait(timeout={"a": 60}.get("a"))


@pytest.mark.parametrize("wait", [acquires, enters, gets, calls_a_library])
def test_only_a_library_is_a_native_wait(wait):
    lock, box, seen = threading.Lock(), queue.SimpleQueue(), []

    def look():
        while main_thread.frame().f_code is not wait.__code__ or main_thread.seconds_without_python() < 0.05:
            time.sleep(0.01)
        while not main_thread.waits_for_a_thread():
            time.sleep(0.01)
        seen.append(main_thread.is_in_native_wait())
        lock.release()
        box.put(None)

    lock.acquire()
    (looker := threading.Thread(target=look, daemon=True)).start()
    wait(lock, box)
    looker.join()
    assert seen == [wait is calls_a_library]
