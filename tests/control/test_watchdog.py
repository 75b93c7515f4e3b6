"""The watchdog's judgement, in real processes. The fault suite tries it with each framework."""

import contextlib
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from distcore.cluster.address import several_free

# Ranks, and the timeout.
JOBS = {
    "stuck": (2, 900),
    "spinning": (2, 900),
    "saving": (2, 900),
    "blind_hub": (3, 900),
    "deadlock": (2, 4),
    "chain": (4, 4),
    "bystander": (3, 4),
    "queue": (3, 6),
    "loop": (2, 4),
    "compiling": (2, 4),
}


@pytest.fixture(scope="module")
def ending():
    """Start all jobs, which mostly wait, and give a function that returns a rank's code and errors."""
    with contextlib.ExitStack() as resources:
        processes = {}
        for (name, (size, timeout)), address in zip(JOBS.items(), several_free(len(JOBS)), strict=True):
            for rank in range(size):
                environ = {"RANK": rank, "WORLD_SIZE": size, "COORDINATOR": address}
                process = processes[name, rank] = subprocess.Popen(
                    [sys.executable, Path(__file__).with_name("watched_job.py"), name, str(timeout)],
                    env=os.environ | {f"DISTCORE_{key}": str(value) for key, value in environ.items()},
                    stderr=subprocess.PIPE,
                    text=True,
                )
                resources.enter_context(process)
                resources.callback(process.kill)

        def wait(name, rank):
            _, errors = processes[name, rank].communicate(timeout=200)
            return processes[name, rank].returncode, errors

        yield wait


@pytest.mark.parametrize("job", ["stuck", "spinning"])
def test_a_call_that_cannot_be_interrupted_ends_the_process(ending, job):
    code, errors = ending(job, 1)
    assert code == 1
    assert re.search(r"distcore: Rank 0 has died.*watched_job.py:\d+.*cannot be interrupted", errors), errors


def test_a_program_that_handles_the_error_is_left_to_it(ending):
    assert ending("saving", 1) == (
        0,
        "Rank 0 has died: it was killed or it crashed. See its output for the cause.\n",
    )


def test_news_of_a_death_does_not_depend_on_rank_0(ending):
    code, errors = ending("blind_hub", 1)
    assert code == 0, errors
    assert re.search("Rank 2 has died.* Rank 1 was in an exchange at", errors), errors


@pytest.mark.parametrize("rank", [0, 1])
def test_a_deadlock_shows_where_each_rank_waits(ending, rank):
    code, errors = ending("deadlock", rank)
    last = errors.splitlines()[-1]
    assert code == 1
    assert all(words in last for words in ("wait for each other", "in broadcast at", "in barrier at")), errors


def test_the_late_rank_is_the_one_at_the_end_of_the_chain(ending):
    code, errors = ending("chain", 0)
    assert code == 1
    assert re.search(r"^Rank 0 has waited 2 s in barrier at \S+, for rank 2\. Rank 2: at", errors), errors
    assert "distcore: Rank 2 did not arrive in time" in errors


def test_the_warning_is_not_left_to_a_rank_that_has_hardly_waited(ending):
    _, errors = ending("bystander", 1)
    assert re.search(r"^Rank 1 has waited 2 s in barrier at \S+, for rank 2\.", errors), errors


def test_a_stall_in_an_exchange_is_logged_by_the_lowest_rank_alone(ending):
    assert ["has waited 3 s" in ending("queue", rank)[1] for rank in range(2)] == [True, False]


@pytest.mark.parametrize("name", ["loop", "compiling"])
def test_progress_is_no_stall_and_closing_leaves_nothing(ending, name):
    assert [ending(name, rank) for rank in range(2)] == [(0, "")] * 2
