from pathlib import Path

from check_jobs import Job, checks_test

FILES = [
    Path(__file__).with_name(f"{topic}_checks.py")
    for topic in ("tracing", "training", "input", "batch", "dtensor", "keras", "sharding", "foreign")
]
FILES += [
    Path(__file__).parents[1] / "support" / f"{name}_checks.py"
    for name in ("deadlock", "thread", "soak", "gradient")
]


JOB = Job("tensorflow", FILES, 2, tracer="tensorflow:function")

test_check = checks_test(JOB, Job("tensorflow", [], 3, kernel=False, tracer=JOB.tracer, full=FILES))


def test_autograph_has_nothing_to_warn_of(request):
    assert "AutoGraph could not" not in JOB.report(request.session).output
