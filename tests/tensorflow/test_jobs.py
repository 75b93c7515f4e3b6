import functools
from pathlib import Path

import pytest

from distcore.testing import check_names, run_checks

FILES = [
    Path(__file__).with_name(f"{topic}_checks.py")
    for topic in ("tracing", "training", "input", "batch", "dtensor", "keras", "sharding", "foreign")
]
FILES += [
    Path(__file__).parents[1] / "support" / f"{name}_checks.py"
    for name in ("deadlock", "thread", "soak", "gradient")
]


@functools.cache
def report(processes, kernel):
    return run_checks(
        "tensorflow", FILES, processes=processes, shared_memory=kernel, tracer="tensorflow:function"
    )


@pytest.mark.parametrize("name", check_names(FILES))
@pytest.mark.parametrize(
    "job", [(2, True), pytest.param((3, False), marks=pytest.mark.full)], ids=["2-kernel", "3-engine"]
)
def test_in_a_job(job, name):
    report(*job).require(name)


def test_autograph_has_nothing_to_warn_of():
    assert "AutoGraph could not" not in report(2, True).output
