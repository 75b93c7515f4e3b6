"""Saves to an S3 server that fail or are killed at each of their requests in turn."""

import itertools
import os
import signal
import threading

import pytest
import s3_server
from saving_jobs import Jobs, save_version, version_in
from store_ranks import on_ranks

from distcore.checkpoint.store import cloud, names
from distcore.checkpoint.store.files import open_folder
from distcore.checkpoint.store.steps import Series
from distcore.errors import DistcoreError

pytestmark = pytest.mark.timeout(600)

FAULTS = {
    "refused": (False, 403),
    "done, but refused": (True, 403),
    "throttled": (False, 503),
    "too many requests": (False, 429),
    "done, but the reply is lost": (True, 500),
}
"""Whether the request takes effect, and the status that the client gets. Only 403 is not retried."""


def cases(*in_ci, among):
    every = itertools.product(among, ["replace", "series"], [False, True])
    return [pytest.param(*case, marks=[pytest.mark.full] * (case not in in_ci)) for case in every]


def at_request(server, number, act):
    """Let `act` answer a request, counted from 0. Return an event that is set if it came to that."""
    numbers, reached = itertools.count(), threading.Event()

    def intercept(request, carry_out):
        if next(numbers) != number:
            return carry_out()
        reached.set()
        return act(carry_out)

    server.intercept = intercept
    return reached


def save_on_threads(url, version, kind, background):
    return on_ranks(2, lambda team: save_version(team, url, version, kind, background), timeout=4)


def each_request(url, kind):
    """Count requests, with a version for each. The one before it is saved first, and must leave no other."""
    for number in itertools.count():
        save_and_clear_up(url, 2 * number, kind)
        yield number, 2 * number + 1


def save_and_clear_up(url, version, kind):
    assert save_on_threads(url, version, kind, False) == [None, None]
    if kind == "series":
        assert Series(url).started() == [version]
    left = (Series(url).folder(version) if kind == "series" else open_folder(url)).names()
    assert sorted(map(names.is_data, left)) == [False, True, True], left


@pytest.mark.parametrize(
    ("fault", "kind", "background"),
    cases(
        ("done, but refused", "replace", True),
        ("done, but the reply is lost", "replace", False),
        among=FAULTS,
    ),
)
def test_a_failed_request_never_loses_the_last_checkpoint(server, url, monkeypatch, fault, kind, background):
    takes_effect, status = FAULTS[fault]
    cloud._connect.cache_clear()
    backoff = {"init_backoff": cloud.datetime.timedelta(milliseconds=1)}
    monkeypatch.setattr(cloud, "RETRIES", cloud.RETRIES | {"backoff": backoff})
    failures = 0
    for number, version in each_request(url, kind):
        reached = at_request(server, number, lambda go: (takes_effect and go(), s3_server.error(status))[1])
        outcomes = save_on_threads(url, version, kind, background)
        server.intercept = None
        assert all(outcome is None or isinstance(outcome, DistcoreError) for outcome in outcomes), outcomes
        assert version_in(url) in ([version] if None in outcomes else [version - 1, version]), outcomes
        failures += any(outcomes)
        if not reached.is_set():
            break
    assert number > 20
    assert failures > 10 if status == 403 else failures == 0


@pytest.mark.parametrize(
    ("victims", "kind", "background"), cases(("all", "replace", False), among=["all", "first"])
)
def test_a_killed_job_never_loses_the_last_checkpoint(server, url, victims, kind, background):
    def kill(carry_out):
        for process in jobs.processes()[: 1 if victims == "first" else None]:
            os.kill(process, signal.SIGKILL)
        return carry_out()

    with Jobs() as jobs:
        for number, version in each_request(url, kind):
            reached = at_request(server, number, kill)
            jobs.start(url, [version], kind, background)
            codes = jobs.wait()
            server.settle()
            server.intercept = None
            assert version_in(url) in ([version] if 0 in codes else [version - 1, version])
            if not reached.is_set():
                break
            assert codes[0] == -signal.SIGKILL
    assert (number > 20, codes) == (True, [0, 0])


@pytest.mark.parametrize("lands", ["before", "after"])
def test_a_commit_that_takes_effect_late_harms_nothing(server, url, lands):
    """The client gives up on the request, and the store carries it out during or after the next save."""
    assert save_on_threads(url, 1, "replace", False) == [None, None]
    delayed = []

    def delay(request, carry_out):
        if request.method != "PUT" or not request.path.endswith(names.MANIFEST):
            return carry_out()
        if not delayed:
            delayed.append(carry_out)
            return s3_server.error(403)
        if lands == "before":
            delayed[0]()
        return carry_out()

    server.intercept = delay
    assert all(save_on_threads(url, 2, "replace", False))
    assert version_in(url) == 1
    outcomes = save_on_threads(url, 3, "replace", False)
    if lands == "before":
        assert all("Another job has written" in str(outcome) for outcome in outcomes)
    else:
        assert delayed[0]().status_code == 412
    assert version_in(url) == {"before": 2, "after": 3}[lands]
    assert (
        len({names.save_id_of(name) for name in open_folder(url).names()}) == {"before": 3, "after": 2}[lands]
    )
