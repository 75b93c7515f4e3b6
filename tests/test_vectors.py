"""Worked cases from a JSON file, chosen with ``--vectors FILE``, checked through the public API.

To cover another family, add a module under ``vectors/`` with the same two tables as ``vectors/sharding.py``.
"""

import json

import pytest

from distcore.errors import DistcoreError

from .vectors import sharding

RUNNERS = sharding.RUNNERS
"""By family: a function from a case's input to a result in the file's terms."""
CORRECTIONS = sharding.CORRECTIONS
"""By family: a function from the input of an upstream defect to the right result (prose in the file)."""


def load(config):
    return json.loads(config.getoption("--vectors").read_text())


def pytest_generate_tests(metafunc):
    vectors = load(metafunc.config)
    if "case" in metafunc.fixturenames:
        cases = [
            pytest.param(family, case, id=f"{family}-{number}")
            for family, content in vectors["families"].items()
            for number, case in enumerate(content["cases"])
            if family in RUNNERS
        ]
        metafunc.parametrize(("family", "case"), cases)
    if "defect" in metafunc.fixturenames:
        defects = [defect for defect in vectors["upstream_defects"] if defect["family"] in RUNNERS]
        metafunc.parametrize("defect", defects, ids=[defect["family"] for defect in defects])


@pytest.fixture(scope="module", autouse=True)
def _report_uncovered_families(pytestconfig):
    class Summary:
        def pytest_terminal_summary(self, terminalreporter):
            families = load(pytestconfig)["families"]
            uncovered = [family for family in families if family not in RUNNERS]
            terminalreporter.write_line(
                f"vectors: {len(families) - len(uncovered)} of {len(families)} families checked"
                + (f"; not covered yet: {', '.join(uncovered)}" if uncovered else "")
            )

    pytestconfig.pluginmanager.register(Summary())


def run(family, given):
    """Return the result as JSON would hold it, so that tuples compare equal to lists."""
    return json.loads(json.dumps(RUNNERS[family](given)))


def test_case(family, case):
    expected = case["expected"]
    if isinstance(expected, dict) and "error" in expected:
        with pytest.raises(DistcoreError):
            run(family, case["input"])
    else:
        assert run(family, case["input"]) == expected


def test_upstream_defect_is_corrected(defect):
    family, given = defect["family"], defect["input"]
    result = run(family, given)
    assert result == CORRECTIONS[family](given)
    assert result != defect["upstream_result"]
