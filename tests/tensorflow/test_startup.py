import re
from pathlib import Path

import pytest
import tensorflow as tf
from launching import DISTCORE, run

import distcore as dc
from distcore.errors import BackendError


def test_only_one_device_can_be_had_once_tensorflow_has_run():
    ones = tf.ones(2)
    with pytest.raises(BackendError, match=r"Call dc\.init first"):
        dc.init("tensorflow", devices_per_process=2)
    with dc.init("tensorflow") as rt:
        assert rt.to_numpy(rt.all_reduce(ones)).tolist() == [1, 1]


def test_the_engine_times_out_and_a_failing_rank_ends_the_job():
    script = Path(__file__).with_name("failing_job.py")
    # With the checks, the ranks would wait before they reach the engine.
    ending = run(*DISTCORE, "run", "-n3", script, environ={"DISTCORE_CHECKS": "0"}, timeout=280)
    text = ending.output
    assert ending.code == 7, text
    for mode in ("eager", "traced"):
        assert re.search(rf"{mode}: .*Rank 2 did not arrive in time.* 5 s", text), text
