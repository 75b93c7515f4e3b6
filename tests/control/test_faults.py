"""The words for a rank that has failed."""

import json

import pytest

from distcore.control import faults


def test_a_failure_is_placed_at_the_programs_line_and_not_a_librarys():
    with pytest.raises(json.JSONDecodeError) as caught:
        json.loads("{")
    text = faults.failed(1, caught.value).text
    assert text.startswith(f"Rank 1 failed at {__file__}:{caught.tb.tb_lineno} with JSON")


def test_a_first_line_that_introduces_more_ends_in_a_full_stop():
    assert faults.failed(0, ValueError("They differ:\n  a table")).text.endswith("They differ.")
