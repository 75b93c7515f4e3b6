"""Checks for a job on several hosts."""

import numpy as np

from distcore.allreduce.transports import Auto
from distcore.testing.fixtures import RecordingAlgorithm


def check_auto_takes_shared_memory_within_hosts_and_the_engine_between(case):
    rt, inputs = case.rt, case.per_rank((12,))
    hosts = [device.host for device in rt.devices]
    seen = RecordingAlgorithm(Auto())
    case.equal(rt.all_reduce(case.mine(inputs), algorithm=seen), inputs.sum(0))
    if hosts == [0, 0, 1, 1]:
        wanted = [("shared", "reduce_scatter"), ("native", "all_reduce"), ("shared", "all_gather")]
    else:
        case.expect(hosts == [0, 0, 1])
        across = [("native", "all_reduce")] * (rt.rank != 1)
        wanted = across if rt.rank == 2 else [("shared", "all_reduce"), *across, ("shared", "broadcast")]
    case.expect(list(zip(seen.routes, (call[0] for call in seen.calls), strict=True)) == wanted, str(seen))


def check_two_level_algorithms_follow_the_hosts(case):
    rt = case.rt
    inputs = case.rng.normal(size=(rt.world_size, 1001)).astype(np.float32)
    for spec in ("auto", "hierarchical", "nccl/xring", "nccl/rechd", "nccl/pscpu", "pscpu/pscpu", "xring#2"):
        total = rt.all_reduce(case.mine(inputs), "mean", algorithm=spec)
        case.close(total, inputs.mean(0), spec, atol=1e-6)
        case.equal(total, rt.broadcast(total), spec)
    case.close(rt.start_all_reduce(case.mine(inputs)).wait(), inputs.sum(0), atol=1e-5)
