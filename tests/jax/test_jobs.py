"""The checks beside this file, other than those of plans."""

from pathlib import Path

import pytest
from check_jobs import Job, checks_test
from shared_jobs import DEADLOCKS, REPLICAS, SOAK, SUMS, THREADS, soak_test


def own(*names):
    return [Path(__file__).with_name("checks") / f"{name}.py" for name in names]


# Without --full, these run only with one device in each process.
REPEATED = [
    "independent_reductions_keep_their_order",
    "plain_grad_and_optax",
    "nnx_state_follows_one_device",
    "steps_in_a_loop_beside_a_reduction_by_the_compiler",
    "a_model_that_hides_its_arrays_is_refused",
    "second_derivatives_are_right_or_refused",
]
SILENT = [
    Job("jax", [*own("collective", "training"), DEADLOCKS, THREADS, SOAK, SUMS, *own("kernel")], processes=3),
    Job("jax", own("collective", "training", "sharding"), processes=2, devices=2, slow=REPEATED),
]
# Gloo prints a line when a program's own code uses a new group.
OTHERS = Job("jax", own("guard", "property", "foreign"), 2, devices=2, full=[REPLICAS, *own("drift")])

test_check = checks_test(*SILENT, OTHERS)
test_many_mixed_collectives_leave_nothing_behind = soak_test("jax")


@pytest.mark.parametrize("job", SILENT, ids=str)
def test_the_job_prints_nothing(request, job):
    assert job.output(request.session) == ""
