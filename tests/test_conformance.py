from conformance_jobs import conformance_test

from distcore.testing import run_checks

test_conformance = conformance_test(
    "numpy",
    [(1, 1, True), (1, 4, True)],
    [(1, k, True) for k in (1, 2, 3, 4, 6, 8)],
    algorithm_jobs=[(1, k, True) for k in (1, 3, 8)],
)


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
