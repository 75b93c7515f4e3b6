"""Signals that reach every process of a job."""

import os
import signal

import pytest
from preempted_jobs import preempt

import distcore as dc

POOL = """
import multiprocessing, time
import numpy as np

def pause(step):
    time.sleep(0.02)
    return step

def batches(rt):
    with multiprocessing.get_context(METHOD).Pool(1) as pool:
        for step in range(1, 10_000):
            yield pool.apply(pause, [step])
"""


@pytest.mark.parametrize(
    ("number", "method"),
    [
        (signal.SIGUSR1, "fork"),
        pytest.param(signal.SIGTERM, "spawn", marks=pytest.mark.full),
        pytest.param(signal.SIGTERM, "fork", marks=pytest.mark.full),
    ],
)
def test_a_pool_outlives_the_signal_until_the_job_has_saved(tmp_path, number, method):
    preempt(tmp_path, "numpy", f"METHOD = {method!r}{POOL}", number, ranks=1)


def test_only_signals_that_announce_an_end_can_be_chosen(tmp_path):
    with dc.init("numpy") as rt:
        with pytest.raises(dc.ArgumentError, match="Choose among"):
            dc.checkpoint.Manager(rt, tmp_path, signals=[signal.SIGKILL])
        manager = dc.checkpoint.Manager(rt, tmp_path, signals=[signal.SIGTERM, signal.SIGUSR2])
        manager.maybe_save(1, {})
        os.kill(os.getpid(), signal.SIGUSR2)
        with pytest.raises(SystemExit, match=str(128 + signal.SIGUSR2)), manager:
            manager.maybe_save(2, {})
    assert manager.steps() == [2]
    assert signal.getsignal(signal.SIGUSR2) == signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
