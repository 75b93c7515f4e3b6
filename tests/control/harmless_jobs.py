"""Healthy programs that look like faults, on NumPy arrays and shared memory.

All run at once, in processes forked after the imports. The output maps each to its ranks' exit codes.
"""

import _thread
import code
import json
import os
import queue
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import distcore as dc
from distcore.backend import Backend, discovery
from distcore.cluster.address import several_free
from distcore.sharding import default_mesh
from distcore_numpy.array import ShardedArray
from distcore_numpy.backend import NumpyBackend
from distcore_numpy.collectives import Rendezvous, ThreadEngine
from distcore_numpy.sharding import NumpySharding
from distcore_numpy.tensors import NumpyOps

LONG = 6
"""Seconds, after which a watchdog has looked into a wait."""


class Replicating(NumpySharding):
    def from_shards(self, shards, spec):
        return ShardedArray(dict.fromkeys(spec.mesh.device_ids, np.array(shards[0])), spec)


class OneHost(NumpyBackend):
    """Leaves everything between processes to shared memory."""

    def __init__(self, job):
        Backend.__init__(self, job)
        self.ops = NumpyOps(1)

    def engine(self, partition, lane):
        return ThreadEngine(Rendezvous(), (0,), 0)

    def sharding(self, network):
        return Replicating(network)


def join():
    return dc.init("numpy", timeout=150)


def wait_for_input():
    """Wait as a framework's input pipeline does."""
    wait = threading.Lock().acquire
    wait()
    wait(timeout=LONG)


def a_group_goes_on_after_another_rank_has_left(rank):
    with join() as rt, default_mesh(dc.Mesh({"x": 2})):
        if rank < 2:
            rt.all_reduce(1, axis="x")
        rt.barrier()
        if rank == 1:
            wait_for_input()
        assert rank == 2 or rt.all_reduce(1, axis="x") == 2


def a_runtime_goes_on_after_another_has_closed(rank):
    with join() as first, join() as second:
        if rank:
            first.close()
            wait_for_input()
        assert second.all_reduce(1) == 2


def an_input_thread_places_batches_at_its_own_pace(rank):
    with join() as rt:
        spec, batches = dc.ShardingSpec(rt.mesh(data=2), [None]), queue.Queue()
        loader = threading.Thread(target=lambda: batches.put(rt.shard(np.ones(4), spec)))
        rt.shard(np.ones(4), spec)
        for turn in range(2):
            if turn == rank:
                loader.start()
                loader.join()
            assert rt.all_reduce(1) == 2
        assert batches.get_nowait().shape == (4,)


def one_thread_joins_and_works_and_another_leaves(rank):
    def work():
        rt = join()
        return rt, rt.backend.job.exchange(rank)

    with ThreadPoolExecutor(1, f"worker of rank {rank}") as pool:
        rt, ranks = pool.submit(work).result()
        assert ranks == [0, 1]
        assert pool.submit(rt.all_reduce, 1).result() == 2
    rt.close()
    with join() as rt:
        assert rt.all_reduce(1) == 2


def an_error_at_a_prompt_is_no_failure(rank):
    rt = join()
    if rank:
        code.InteractiveInterpreter().runsource("typo")
    else:
        wait_for_input()
    rt.close()


def a_job_that_starts_in_a_handler_finishes_its_reductions(rank):
    try:
        raise MemoryError
    except MemoryError:
        with join() as rt:
            rt.start_all_reduce(np.ones(1)).wait()
            time.sleep(0 if rank else LONG / 2)
            handle = rt.start_all_reduce(np.ones(1))
            assert rank or handle.wait() == 2


def a_frameworks_thread_has_another_number_on_each_rank(rank):
    with join() as rt:
        for _ in range(rank):
            threading.Thread()
        results = queue.Queue()
        _thread.start_new_thread(lambda: results.put(rt.all_reduce(1)), ())
        assert results.get(timeout=30) == 2


def a_forked_child_leaves_the_job_alone(rank):
    with join() as rt:
        rt.start_all_reduce(np.ones(1)).wait()
        time.sleep(0 if rank else 1)
        running = rt.start_all_reduce(np.ones(1))
        if not (child := os.fork()):
            signal.alarm(30)
            try:
                rt.barrier()
            except dc.CommunicationError as error:
                sys.exit("forked child" not in str(error))
            sys.exit(1)
        assert (os.waitpid(child, 0)[1], running.wait(), rt.all_reduce(1)) == (0, 2, 2)


def pause_all_ranks(rank, wait):
    """Stop both ranks for longer than the timeout, while rank 0 waits for rank 1."""
    with dc.init("numpy", timeout=LONG) as rt:
        processes = rt.backend.job.exchange(os.getpid())
        if rank:
            pause = f"kill -STOP $0 $1; sleep {LONG + 3}; kill -CONT $0 $1; sleep 1"
            subprocess.run(["sh", "-c", f"sleep 0.5; {pause}", *map(str, processes)], check=True)
        wait(rt)
        rt.barrier()


def a_job_is_paused_in_a_collective(rank):
    pause_all_ranks(rank, lambda rt: rt.barrier())


def a_job_is_paused_in_an_exchange(rank):
    pause_all_ranks(rank, lambda rt: rt.backend.job.exchange(rank))


def a_job_without_shared_memory_is_paused(rank):
    os.environ["DISTCORE_SHARED_MEMORY"] = "0"
    pause_all_ranks(rank, lambda rt: rt.barrier())


JOBS = {
    a_group_goes_on_after_another_rank_has_left: 3,
    a_runtime_goes_on_after_another_has_closed: 2,
    an_input_thread_places_batches_at_its_own_pace: 2,
    one_thread_joins_and_works_and_another_leaves: 2,
    an_error_at_a_prompt_is_no_failure: 2,
    a_job_that_starts_in_a_handler_finishes_its_reductions: 2,
    a_frameworks_thread_has_another_number_on_each_rank: 2,
    a_forked_child_leaves_the_job_alone: 2,
    a_job_is_paused_in_a_collective: 2,
    a_job_is_paused_in_an_exchange: 2,
    a_job_without_shared_memory_is_paused: 2,
}


def main():
    registry = discovery.discover()
    discovery.discover, discovery.load = lambda: registry, lambda info: OneHost
    children = {job.__name__: [] for job in JOBS}
    for (job, size), address in zip(JOBS.items(), several_free(len(JOBS)), strict=True):
        for rank in range(size):
            if not (child := os.fork()):
                signal.alarm(180)
                os.dup2(os.open(job.__name__, os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
                os.environ.update(dc.Cluster(rank=rank, world_size=size, coordinator=address).to_environ())
                return job(rank)
            children[job.__name__].append(child)
    print(json.dumps({name: [os.waitpid(each, 0)[1] for each in own] for name, own in children.items()}))


if __name__ == "__main__":
    main()
