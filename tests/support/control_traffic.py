"""Counting the exchanges in which ranks wait for each other without moving the program's data."""

import contextlib
import traceback
from unittest import mock

import distcore as dc
from distcore.control.checks.rounds import SocketRounds

BUDGET = 2
DEPTHS = 1, 2
STEPS = 7
"""Checks for drift add exchanges to steps 1, 2, 4, 8 and so on, so not to all of the last three."""

_SPLIT = {"*up*": {"out": "model"}, "*down*": {"in": "model"}}
PLANS = {"data": None, "fsdp": dc.Plan(fsdp="data"), "tensor": dc.Plan(mesh={"model": -1}, rules=_SPLIT)}


@contextlib.contextmanager
def exchanges():
    """Yield a list that gains the callers of each round over sockets."""
    seen, spread = [], SocketRounds._spread

    def noted(*args):
        seen.append(" > ".join(frame.name for frame in traceback.extract_stack(limit=16)))
        return spread(*args)

    with mock.patch.object(SocketRounds, "_spread", noted):
        yield seen


def last_step(rt, rng, step, width):
    """Run a step on batches of three arrays. Return the exchanges of the quietest of the last three calls."""
    found = []
    for _ in range(STEPS):
        with exchanges() as seen:
            float(step(*rt.shard_batch(batch_of(rng, 12, width))))
        found.append(seen)
    return min(found[-3:], key=len)


def batch_of(rng, rows, width):
    """Return inputs, targets and weights."""
    return tuple(rng.normal(size=shape).astype("float32") for shape in ((rows, width), (rows, width), rows))


def expect_budget(case, seen, note):
    case.expect(0 < len(seen) <= BUDGET, "\n".join([f"{note}: {len(seen)} exchanges", *seen]))
