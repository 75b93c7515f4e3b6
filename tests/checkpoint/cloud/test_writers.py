"""Two jobs that save to one place, in a directory and on an S3 server."""

import os
import signal
import threading
import time

import pytest
from saving_jobs import REFUSED, Jobs, save_version, version_in

from distcore.checkpoint import store
from distcore.checkpoint.store import lease, saving
from distcore.checkpoint.store.files import open_folder
from distcore.checkpoint.store.lease import Lease
from distcore.checkpoint.store.steps import Series
from distcore.errors import CheckpointError

pytestmark = pytest.mark.timeout(120)

SHORTEST = 4
"""The timeout of a job whose lease lasts two seconds."""


@pytest.fixture(params=["directory", "s3"])
def place(request, tmp_path):
    return str(tmp_path) if request.param == "directory" else request.getfixturevalue("url")


@pytest.fixture
def on_other_hosts(monkeypatch):
    """No writer can see whether another's process is alive."""
    monkeypatch.setattr(lease, "_place", lambda folder: os.urandom(8).hex())


@pytest.mark.parametrize("kind", ["replace", "series"])
def test_two_racing_jobs_leave_one_whole(place, kind):
    with Jobs() as first, Jobs() as second:
        for number in range(3):
            url = f"{place}/{number}"
            first.start(url, [1, 3, 5], kind, False)
            second.start(url, [2, 4, 6], kind, number == 1)
            codes = [first.wait(), second.wait()]
            assert all(each in ([0, 0], [REFUSED, REFUSED]) for each in codes)
            version = version_in(url)
            if kind == "series":
                assert sorted(codes) == [[0, 0], [REFUSED, REFUSED]]
                assert Series(url).started() == [version] == [5 + codes.index([0, 0])]


def test_of_many_writers_at_once_exactly_one_gets_in(place):
    def attempt():
        barrier.wait()
        try:
            held.append(Lease(open_folder(place), 60))
        except CheckpointError as error:
            refused.append(str(error))

    for _ in range(3):
        barrier, held, refused = threading.Barrier(4), [], []
        threads = [threading.Thread(target=attempt) for _ in range(4)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        assert (len(held), len(refused)) == (1, 3), refused
        held[0].release()
        assert open_folder(place).names() == []


def test_a_writer_is_named_while_it_lives_and_blocks_nobody_once_killed(place):
    with Jobs() as jobs:
        jobs.start(place, [1], "series", False, linger=True)
        while not Series(place).complete():
            time.sleep(0.01)
        with pytest.raises(
            CheckpointError, match=f"Another job is writing .* process {jobs.processes()[0]} on"
        ):
            save_version(store.CheckpointGroup(), place, 2, "series", False)
        for process in jobs.processes():
            os.kill(process, signal.SIGKILL)
        jobs.wait()
    save_version(store.CheckpointGroup(), place, 2, "series", False)
    assert open_folder(place).names() == ["step-00000002"]


def test_a_writer_on_another_host_is_known_by_its_heartbeat(place, on_other_hosts):
    with Lease(open_folder(place), SHORTEST) as first:
        with pytest.raises(CheckpointError, match="is writing to"):
            Lease(open_folder(place), SHORTEST)
        first.confirm()


def test_a_silent_writer_on_another_host_is_replaced_and_cannot_commit(place, on_other_hosts, monkeypatch):
    def pause(*arguments):
        receipt = write_files(*arguments)
        monkeypatch.setattr(saving, "write_files", write_files)
        save_version(store.CheckpointGroup(timeout=SHORTEST), place, 3, "replace", False)
        return receipt

    save_version(store.CheckpointGroup(), place, 1, "replace", False)
    write_files = saving.write_files
    monkeypatch.setattr(saving, "write_files", pause)
    monkeypatch.setattr(Lease, "_beat", lambda lease: None)
    with pytest.raises(CheckpointError, match="no longer the writer"):
        save_version(store.CheckpointGroup(timeout=SHORTEST), place, 2, "replace", False)
    assert (version_in(place), len(open_folder(place).names())) == (3, 2)


def test_a_writer_that_died_long_ago_costs_no_wait(tmp_path, on_other_hosts, monkeypatch):
    with Lease(open_folder(tmp_path), 600) as first:
        (claim,) = tmp_path.iterdir()
        os.utime(claim, (time.time() - 40,) * 2)
        pauses = []
        monkeypatch.setattr(lease.time, "sleep", pauses.append)
        with Lease(open_folder(tmp_path), 600):
            assert (first.is_held(), sum(pauses) < 0.1) == (False, True)
