"""Twenty real processes, in which polls, departures and the deadlock search pass through other ranks."""

import sys
from pathlib import Path

import pytest
from launching import run


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "error", "count", "warnings"),
    [
        ("straggler", "CommunicationTimeoutError: Rank 10 did not arrive in time.", 19, 1),
        ("early_exit", "CommunicationError: Rank 10 left the job while others", 19, 0),
        ("deadlock", "MismatchError: Ranks disagree on the operation", 20, 0),
    ],
)
def test_every_rank_gets_the_diagnosis(name, error, count, warnings):
    command = [sys.executable, Path(__file__).with_name("large_jobs.py"), name]
    done = run(*command, timeout=200)
    assert done.stdout.count(error) >= count, done.output
    assert done.stderr.count("has waited 8 s") == warnings, done.stderr
