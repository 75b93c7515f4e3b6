import contextlib
import secrets
import sys
import time
from pathlib import Path

from check_jobs import Job, checks_test
from launching import Process

import distcore as dc

from ..torch import test_plans as plans
from . import suites

BACKEND = "torch"
STREAMS = Path(__file__).with_name("torch_streams.py")

test_conformance = suites.conformance(BACKEND)
test_plans = plans.test_check
TestFaults = suites.faults(BACKEND)
test_steps = suites.steps(BACKEND)
test_features = checks_test(Job(BACKEND, [STREAMS.with_name("torch_features.py")], 2))
test_streams = checks_test(Job(BACKEND, [STREAMS], 2))


def test_streams_of_a_killed_rank_neither_hold_up_the_survivor_nor_spoil_its_weights():
    """No launcher ends the survivor, and its timeout is ten minutes."""
    job = {
        "DISTCORE_WORLD_SIZE": "2",
        "DISTCORE_COORDINATOR": str(dc.Address.free()),
        "DISTCORE_TOKEN": secrets.token_hex(16),
    }
    with contextlib.ExitStack() as stack:
        survivor, victim = [
            stack.enter_context(Process(sys.executable, STREAMS, environ=job | {"DISTCORE_RANK": rank}))
            for rank in "01"
        ]
        assert victim.wait(300).code == -9, str(victim.ending())
        death = time.monotonic()
        ending = survivor.wait(60)
    print(f"The survivor ended {time.monotonic() - death:.1f} s after the other rank.")
    assert ending.code == 1, str(ending)
    assert "Rank 1 has died" in ending.stderr, str(ending)
    assert "The weights are those of the last whole step." in ending.stdout, str(ending)
