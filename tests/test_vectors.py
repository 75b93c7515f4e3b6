"""Worked cases from the JSON files in ``vectors/``, and from one more chosen with ``--vectors FILE``.

Each module in ``vectors/`` has these tables, by family:

    RUNNERS      from a case's input to a result in the file's terms
    CORRECTIONS  from the input of an upstream defect to the right result, which the file has only as prose
    EXTENSIONS   from an input that upstream refuses to distcore's result, or None if it refuses it too
"""

import json
from pathlib import Path

import pytest

from distcore.errors import DistcoreError

from .vectors import all_reduce, batch, cluster, sharding

RUNNERS, CORRECTIONS, EXTENSIONS = (
    {
        family: entry
        for module in (cluster, sharding, all_reduce, batch)
        for family, entry in getattr(module, name, {}).items()
    }
    for name in ("RUNNERS", "CORRECTIONS", "EXTENSIONS")
)


def load(config):
    paths = [*sorted(Path(__file__).with_name("vectors").glob("*.json")), config.getoption("--vectors")]
    return [json.loads(path.read_text()) for path in paths if path]


def pytest_generate_tests(metafunc):
    files = load(metafunc.config)
    if "case" in metafunc.fixturenames:
        cases = [
            pytest.param(family, case, id=family)
            for file in files
            for family, content in file["families"].items()
            for case in content["cases"]
        ]
        metafunc.parametrize(("family", "case"), cases)
    if "defect" in metafunc.fixturenames:
        defects = [defect for file in files for defect in file["upstream_defects"]]
        metafunc.parametrize("defect", defects, ids=[defect["family"] for defect in defects])


def is_error(result):
    return isinstance(result, dict) and "error" in result


def check(family, given, expected):
    """Return the result as JSON would hold it, so that tuples compare equal to lists."""
    assert family in RUNNERS, f"no module in vectors/ knows the family {family!r}"
    if is_error(expected):
        with pytest.raises(DistcoreError):
            RUNNERS[family](given)
        return None
    result = json.loads(json.dumps(RUNNERS[family](given)))
    result = {key: result[key] for key in expected} if family in cluster.PARTIAL else result
    assert result == expected
    return result


def test_case(family, case):
    given, expected = case["input"], case["expected"]
    if is_error(expected) and family in EXTENSIONS:
        expected = EXTENSIONS[family](given) or expected
    check(family, given, expected)


def test_upstream_defect_is_corrected(defect):
    family, given = defect["family"], defect["input"]
    assert check(family, given, CORRECTIONS[family](given)) != defect["upstream_result"]
