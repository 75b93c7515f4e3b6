"""Scenarios that go wrong. Each rank prints what it saw, for test_shm.py to judge."""

import contextlib
import json
import os
import resource
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

import numpy as np
from shm_job import ARGUMENTS, EVERYONE, RANK, WORLD_SIZE, await_value, connect, exchange, publish

LAST = WORLD_SIZE - 1


def outcome(call, *arguments):
    try:
        call(*arguments)
    except (Exception, KeyboardInterrupt) as error:
        return f"{type(error).__name__}: {error}"
    return "ok"


def add(channel, count=4, dtype="float32", op="sum"):
    array = np.ones(count, dtype)
    channel.all_reduce([array], [array], dtype, op)


def shared_files():
    files = []
    for link in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            if os.readlink(link).startswith("/dev/shm/"):
                status = link.stat()
                files.append(
                    [status.st_size, status.st_blocks * 512, status.st_mode & 0o777, status.st_nlink]
                )
    return files


def mismatch():
    odd = RANK == LAST
    data = np.zeros(4)
    cases = {
        "size": lambda channel: add(channel, 1_000_000 if odd else 4),
        "empty": lambda channel: add(channel, 0 if odd else 4),
        "dtype": lambda channel: add(channel, dtype="int32" if odd else "float32"),
        "op": lambda channel: add(channel, op="max" if odd else "sum"),
        "root": lambda channel: channel.broadcast([data], [data], LAST if odd else 0),
        "collective": lambda channel: channel.barrier() if odd else add(channel),
        "order": add,
    }
    seen = {}
    for name, call in cases.items():
        memory = connect()
        members = EVERYONE[::-1] if odd and name == "order" else EVERYONE
        channel = memory.channel(members, 0)
        seen[name] = [
            outcome(call, channel),
            outcome(channel.barrier),
            outcome(add, memory.channel(EVERYONE, 1)),
        ]
    return seen


def digests():
    channel = connect().channel(EVERYONE, 0)
    verdicts = [
        channel.agree(2**64 - 1 - (odd == RANK), "a very long name" * 9, 0) for odd in range(WORLD_SIZE + 1)
    ]
    return [verdicts, outcome(add, channel), outcome(channel.agree, -1, "", 0).partition(":")[0]]


def timeout():
    # Only rank 0 is impatient, so rank 1 can learn of the timeout only from it.
    channel = connect(0.3 if RANK == 0 else 600).channel(EVERYONE, 0)
    seen = None if RANK == LAST else outcome(add, channel)
    exchange(None)
    return seen


def interrupt():
    signal.signal(signal.SIGINT, signal.default_int_handler)
    channel = connect(600).channel(EVERYONE, 0)
    if RANK == 0:
        threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGINT]).start()
    seen = None if RANK == LAST else [outcome(add, channel), outcome(add, channel)]
    exchange(None)
    return seen


def departure(how):
    """The last rank leaves. Rank 1 is late, which must not keep rank 0 from noticing."""
    memory = connect(600)
    channel = memory.channel(EVERYONE, 0)
    if RANK == LAST:
        if how == "close":
            memory.close()
            return await_value("noticed-1")
        if os.fork() == 0:  # like a data loader's worker, it outlives its parent
            await_value("noticed-1")
            os._exit(0)
        if how == "kill-in-call":
            threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGKILL]).start()
            add(channel, 1_000_000)
        os.kill(os.getpid(), signal.SIGKILL)
    if RANK == 1:
        await_value("noticed-0")
    seen = outcome(add, channel, 1_000_000)
    publish(f"noticed-{RANK}")
    return seen


def bystander():
    """A rank outside the group may leave while the group waits for a slow member."""
    memory = connect()
    if RANK == LAST:
        return "ok"
    time.sleep(0.4 * RANK)
    return outcome(add, memory.channel(range(LAST), 0))


def misuse():
    memory = connect()
    channel = memory.channel(EVERYONE, 0)
    four, six = np.zeros(4, np.float32), np.zeros(6, np.float32)
    frozen = np.frombuffer(bytes(16), np.float32)
    seen = {
        "arguments": [
            outcome(channel.all_reduce, [four], [six], "float32", "sum"),
            outcome(channel.all_reduce, [four], [], "float32", "sum"),
            outcome(channel.all_reduce, [four], [frozen], "float32", "sum"),
            outcome(channel.all_reduce, [six[::2]], [four[:3]], "float32", "sum"),
            outcome(channel.all_reduce, [four[:3]], [four[:3]], "float64", "sum"),
            outcome(channel.all_reduce, [four], [four], "int32", "mean"),
            outcome(channel.all_reduce, [four], [four], "complex64", "sum"),
            outcome(channel.broadcast, [four], [four], WORLD_SIZE),
            outcome(channel.all_gather, four, six),
            outcome(channel.reduce_scatter, six, four, "float32", "sum"),
            outcome(channel.all_to_all, four, six),
            outcome(memory.channel, [RANK, RANK], 0),
            outcome(memory.channel, [1 - RANK], 0),
            outcome(memory.channel, [], 0),
            outcome(memory.channel, EVERYONE, 3),
        ],
        "stranger": memory.channel([RANK, WORLD_SIZE], 0),
        "files": shared_files(),
    }
    if (child := os.fork()) == 0:
        refusal = outcome(add, channel)
        memory.close()
        publish(f"child-{RANK}", refusal)
        os._exit(0)
    os.waitpid(child, 0)
    seen["child"] = await_value(f"child-{RANK}")
    seen["afterwards"] = outcome(add, channel)

    exchange(None)
    if RANK == 0:
        # Whichever thread is second is refused; the first waits until the memory closes under it.
        with ThreadPoolExecutor(2) as pool:
            calls = as_completed([pool.submit(outcome, channel.barrier) for _ in range(2)])
            seen["second thread"] = next(calls).result()
            memory.close()
            seen["first thread"] = next(calls).result()
    exchange(None)
    memory.close()
    memory.close()
    seen["closed"] = outcome(add, channel)
    seen["left"] = shared_files() + [
        line for line in Path("/proc/self/maps").read_text().split() if "/dev/shm/" in line
    ]
    return seen


def fallback(cause):
    if cause == "no-room":
        resource.setrlimit(resource.RLIMIT_FSIZE, (5 << 20, 5 << 20))
    elif cause == "switch" and RANK == 1:
        os.environ["DISTCORE_SHARED_MEMORY"] = "0"
    elif cause == "no-extension" and RANK == 1:
        sys.modules["distcore.comm.shm._kernel"] = None
    memory = connect()
    return [memory.reason, memory.disabled, memory.host_of, memory.channel([RANK], 0), shared_files()]


def two_hosts():
    """Ranks of different parity hear wrong socket names for each other, as if on different hosts."""
    from distcore.comm.shm import SharedMemory

    def across_hosts(value):
        return [
            item
            if (rank - RANK) % 2 == 0
            else json.loads(json.dumps(item).replace("distcore-", "distcore-far-"))
            for rank, item in enumerate(exchange(value))
        ]

    memory = SharedMemory(RANK, WORLD_SIZE, across_hosts, 60)
    total = np.array(10**RANK)
    memory.channel(EVERYONE[RANK % 2 :: 2], 0).all_reduce([total], [total], "int64", "sum")
    return [memory.host_of, memory.channel(EVERYONE, 0), int(total)]


print(json.dumps(globals()[ARGUMENTS[0]](*ARGUMENTS[1:])))
