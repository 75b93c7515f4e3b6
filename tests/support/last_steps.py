"""What every framework expects of a rank that changes its model in the last steps, or after them."""

import contextlib
import os
import tempfile

import distcore as dc

STEPS = 6
"""Ranks compare their replicas in step 4, and next in step 8."""


def errors_at_close(case, train, in_turn=False):
    """Train in a runtime of its own, and return how many ranks raise when it closes."""
    raised = False
    try:
        with dc.init(case.rt.backend.name, timeout=120) as rt:
            state = train(rt)
            if in_turn and rt.rank:
                case.rt.barrier()
    except dc.DriftError as error:
        raised = "at the end of training" in str(error)
    if in_turn and not case.rt.rank:
        case.rt.barrier()
    del state
    return case.rt.all_reduce(raised)


def expect_a_refused_save(case, rt, state, pattern):
    folder = os.path.join(tempfile.gettempdir(), f"drifted-{case.rt.broadcast(os.getpid())}")
    for write in (dc.checkpoint.save, dc.checkpoint.export_model):
        with case.raises(dc.DriftError, f"{pattern}.* in this save"):
            write(rt, folder, state)
    with contextlib.suppress(FileNotFoundError):
        case.expect(not os.listdir(folder))
