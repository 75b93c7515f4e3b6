import re
import sys

from check_jobs import SUPPORT, Job, checks_test
from conformance_jobs import conformance_test
from launching import run
from shared_jobs import REPLICAS

from distcore.testing import run_checks

test_conformance = conformance_test(
    "numpy", {"processes": "1x1 1x4", "sharding": "1x1 1x2 1x3 1x4 1x6 1x8", "algorithms": "1x1 1x3 1x8"}
)
test_replicas = checks_test(Job("numpy", [REPLICAS], devices=4))


def test_the_runner_reports_wrong_values_errors_and_checks_never_reached(tmp_path):
    file = tmp_path / "checks.py"
    file.write_text(
        "def check_right(case): case.equal(case.rt.all_reduce(1), 1)\n"
        "def check_wrong(case): case.equal(case.rt.all_reduce(1), 2)\n"
        "def check_raises(case): 1 / 0\n"
        "def check_unreached(case): pass\n"
    )
    report = run_checks("numpy", file, timeout=60)
    assert not report.passed
    assert report.failures["right"] == []
    assert report.failures["wrong"] == ["rank 0: line 2: : 1, not 2"]
    assert "ZeroDivisionError" in report.failures["raises"][0]
    assert report.failures["unreached"] == ["rank 0: did not finish"]


def test_a_job_runs_the_selected_checks_and_blames_only_the_one_that_ends_it(tmp_path):
    (tmp_path / "checks.py").write_text(
        "def check_first(case): pass\n"
        "def check_skipped(case): open('ran', 'w')\n"
        "def check_fatal(case): 1 / 0\n"
        "def check_last(case): pass\n"
    )
    (tmp_path / "test_it.py").write_text(
        "from check_jobs import Job, checks_test\ntest = checks_test(Job('numpy', ['checks.py']))\n"
    )
    command = sys.executable, "-m", "pytest", "-v", "-k", "not skipped"
    ending = run(*command, cwd=tmp_path, environ={"PYTHONPATH": str(SUPPORT)})
    verdicts = re.findall(r"(\w+)\] (PASSED|FAILED)", ending.stdout)
    assert verdicts == [("first", "PASSED"), ("fatal", "FAILED"), ("last", "PASSED")], str(ending)
    assert not (tmp_path / "ran").exists()
