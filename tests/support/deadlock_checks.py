"""Mismatches after which a job refuses further calls. Each gets a runtime of its own."""

import contextlib
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import distcore as dc
from distcore import activity
from distcore.errors import ClusterError, MismatchError


@contextlib.contextmanager
def _doomed(case, pattern):
    with dc.init(case.rt.backend.name, timeout=120) as rt:
        with case.raises(MismatchError, pattern):
            yield rt
        with case.raises(MismatchError, "refuses collectives after an earlier failure"):
            rt.all_reduce(1)
        case.rt.barrier()


@contextlib.contextmanager
def _checks(value):
    os.environ["DISTCORE_CHECKS"] = value
    try:
        yield
    finally:
        del os.environ["DISTCORE_CHECKS"]


def check_a_started_reduction_against_a_plain_one(case):
    with _doomed(
        case, r"operation.*\n +0 +start_all_reduce .*deadlock_checks.py:.*\n +1\S* +all_reduce "
    ) as rt:
        rt.start_all_reduce(1).wait()
        rt.all_reduce(1) if rt.rank else rt.start_all_reduce(1).wait()


def check_different_axes_with_different_groups(case):
    if case.rt.world_size != 4:
        return
    for usual, other in [("x", "y"), (None, "y")]:
        with _doomed(case, r"\n +1 +all_reduce .*\[0, 1\] .*Each waits for a rank") as rt:
            rt.mesh(x=2, y=2)
            rt.all_reduce(1, axis=other if rt.rank == 1 else usual)
            rt.barrier()  # Where the ranks whose group was complete find out.


def check_threads_in_different_orders_are_refused(case):
    table = r"thread.*\n +0 .* left_0 .*\n +1\S* .* right_0 "
    with _doomed(case, table) as rt, ThreadPoolExecutor(1, "right" if rt.rank else "left") as pool:
        pool.submit(rt.all_reduce, rt.tensor(np.ones(3, np.float32))).result()


def check_a_started_reduction_has_the_name_of_the_thread_that_started_it(case):
    with _doomed(case, "thread.* left_0 ") as rt, ThreadPoolExecutor(1, "left") as pool:
        (rt.start_all_reduce(1) if rt.rank else pool.submit(rt.start_all_reduce, 1).result()).wait()


def check_gathers_from_threads_in_different_orders_are_refused(case):
    with _doomed(case, "thread.* gather .* left_0 ") as rt, ThreadPoolExecutor(1, "left") as pool:
        x = rt.shard(np.ones(len(rt.devices), np.float32), dc.ShardingSpec(rt.mesh(x=-1), ["x"]))
        rt.gather(x) if rt.rank else pool.submit(rt.gather, x).result()


def check_dtensor_collectives_from_different_threads_are_refused(case):
    if case.rt.backend.name != "torch":  # The other frameworks keep their own collectives.
        return
    with _doomed(case, "thread.*'s all_gather .* left_0 ") as rt, ThreadPoolExecutor(1, "left") as pool:
        x = rt.shard(np.ones(rt.world_size, np.float32), dc.ShardingSpec(rt.mesh(x=-1), ["x"]))
        x.full_tensor() if rt.rank else pool.submit(x.full_tensor).result()


def check_a_rank_that_leaves_after_its_own_error_passes_it_on(case):
    with dc.init(case.rt.backend.name, timeout=120) as rt:
        if rt.rank == 1:
            with case.raises(dc.ArgumentError):
                rt.all_reduce("text")
        else:
            with case.raises(MismatchError, "Rank 1 raised ArgumentError"):
                rt.all_reduce(1)


def check_the_checks_can_be_switched_off_on_all_ranks_together(case):
    name = case.rt.backend.name
    with (
        _checks(str(case.rt.rank)),
        case.raises(ClusterError, "DISTCORE_CHECKS is 0 on rank 0 and not on rank 1"),
    ):
        dc.init(name, timeout=120)
    with _checks("0"), dc.init(name, timeout=120) as rt:
        total = rt.all_reduce({f"key {rt.rank}": 1})
        case.expect(list(total.values()) == [rt.world_size])
        first = threading.Thread(target=lambda: case.equal(rt.all_reduce(1), rt.world_size))
        if rt.rank == 0:
            first.start()
            while activity.latest()[0].end is not None:
                first.join(0.001)
            with case.raises(MismatchError, "another thread was inside one"):
                rt.all_reduce(1)
        case.rt.backend.job.exchange(None)
        if rt.rank:
            first.start()
        first.join()
        case.rt.barrier()
