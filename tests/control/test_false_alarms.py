"""A healthy job is left alone, however much it looks like a faulty one."""

import json
import re
import sys
from pathlib import Path

import pytest
from launching import output_of

PROGRAM = Path(__file__).with_name("harmless_jobs.py")
NAMES = re.findall(r"^def (\w+)\(rank\):", PROGRAM.read_text(), re.MULTILINE)


@pytest.fixture(scope="module")
def endings(tmp_path_factory):
    folder = tmp_path_factory.mktemp("harmless")
    statuses = json.loads(output_of(sys.executable, PROGRAM, cwd=folder, timeout=240))
    assert list(statuses) == NAMES
    return {name: (own, (folder / name).read_text()) for name, own in statuses.items()}


@pytest.mark.parametrize("name", NAMES)
def test_the_job_succeeds(endings, name):
    statuses, errors = endings[name]
    assert not any(statuses), errors
    assert "failed" not in errors
