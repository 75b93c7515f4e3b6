"""What one rank of 1,024 on GPUs sends in a steady step. `large_job.py` plays it on a recording engine."""

import json
import sys
from pathlib import Path

import pytest
from check_jobs import SUPPORT
from launching import run

PLANS = ["data", "fsdp", "hybrid", "tensor and data"]


@pytest.fixture(scope="module")
def recorded():
    program = Path(__file__).with_name("large_job.py")
    ending = run(sys.executable, program, environ={"PYTHONPATH": str(SUPPORT)}, timeout=300)
    assert ending.code == 0, ending
    return json.loads(ending.stdout)


@pytest.fixture(params=PLANS)
def depths(request, recorded):
    """For 3 and for 6 blocks: a step, and the next, with delays and backward on a foreign thread."""
    return [steps[:2] for steps in recorded[request.param]]


def test_two_exchanges_cross_the_job_whatever_the_depth(depths):
    for step in (step for pair in depths for step in pair):
        assert step["rounds"] == [1024, 1024]
        assert len(step["messages"]) <= 3 * 5 * len(step["rounds"])  # To 3 ranks in each of log4(1024) steps.
        assert not [each for each in step["launches"] if each[3] == "torch.int32"]  # The tables of buckets.


def test_only_the_program_and_its_backward_pass_launch(depths):
    for plain, foreign in depths:
        assert set(plain["threads"]) == {"MainThread"}
        assert set(foreign["threads"]) == {"MainThread", "Dummy"}
        assert "connected" not in plain | foreign


def test_delays_leave_the_order_alone(depths):
    for plain, delayed in depths:
        assert plain["launches"] == delayed["launches"]


@pytest.mark.parametrize("plan", PLANS)
def test_a_bucket_keeps_its_place_on_a_rank_that_lacks_its_gradient(recorded, plan):
    for plain, _, lacking in recorded[plan]:
        assert lacking["launches"][: len(plain["launches"])] == plain["launches"]


def test_gradients_outlive_the_side_stream_that_reads_them(depths):
    for step in (step for pair in depths for step in pair):
        assert len(step["inputs alive"]) >= 3
        assert all(step["inputs alive"])


def test_fsdp_gathers_every_block_but_the_first_ahead(recorded):
    launches = recorded["fsdp"][1][0]["launches"]
    gathers = [
        is_aside for op, group, *_, is_aside in launches if (op, group) == ("all_gather", "CALLER of 128")
    ]
    assert gathers == 2 * [False, *5 * [True]]
    assert [is_aside for op, *_, is_aside in launches if op == "reduce_scatter"] == 6 * [True]
    assert recorded["fsdp"][1][0]["nodes aside"] == 6 * [False]
