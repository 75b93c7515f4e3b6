"""Taking figures, and summing them up."""

import re
import time
from pathlib import Path

import numpy as np


def resident_mib(field):
    """Return this process's ``VmRSS``, or its peak ``VmHWM``."""
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def in_order(number, contenders):
    """Return a round's order. It reverses every round, so that none always follows another."""
    return contenders[:: -1 if number % 2 else 1]


def on_slowest_rank(rt, work, gauge, clock=time.perf_counter):
    """Have all ranks work at once. Return the result, and the most seconds and `gauge()` of any rank."""
    rt.barrier()
    start = clock()
    result = work()
    figures = clock() - start, gauge()
    return result, *np.max(rt.backend.job.exchange(figures), axis=0).tolist()


def quartiles(samples):
    return np.quantile(samples, [0.25, 0.5, 0.75])


def median_interval(samples):
    """Return the median between the ends of its 95% interval, which comes from resampling."""
    medians = np.median(np.random.default_rng(0).choice(samples, (2000, len(samples))), 1)
    low, high = np.quantile(medians, [0.025, 0.975])
    return np.array([low, np.median(samples), high])
