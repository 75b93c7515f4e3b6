"""The checks beside this file, other than those of plans."""

from pathlib import Path

from check_jobs import Job, checks_test
from shared_jobs import DEADLOCKS, GRADIENTS, REPLICAS, SOAK, SUMS, THREADS, soak_test


def own(*names):
    return [Path(__file__).with_name("checks") / f"{name}.py" for name in names]


FILES = own("tracing", "training", "input", "batch", "dtensor", "keras_models", "keras_feeds")
FILES += [*own("sharding", "foreign", "listening"), DEADLOCKS, THREADS, SOAK, SUMS, GRADIENTS]
JOB = Job("tensorflow", FILES, processes=2, tracer="tensorflow:function")

test_check = checks_test(
    JOB,
    Job("tensorflow", [], full=own("keras_feeds")),
    Job("tensorflow", [], processes=3, kernel=False, tracer=JOB.tracer, full=FILES),
    Job("tensorflow", [], processes=2, devices=2, full=[REPLICAS, *own("drift")]),
)
test_many_mixed_collectives_leave_nothing_behind = soak_test("tensorflow")


def test_autograph_has_nothing_to_warn_of(request):
    assert "AutoGraph could not" not in JOB.output(request.session)
