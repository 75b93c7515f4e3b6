"""What differs between stores, on SeaweedFS and on Azure's emulator: parts, ranges, listings, conditions."""

import shutil

import numpy as np
import pytest
import store_servers
from saving_jobs import REFUSED, Jobs, version_in
from store_ranks import assert_holds, random_array, save, write_in_background

import distcore as dc
from distcore.checkpoint.store.files import open_folder
from distcore.checkpoint.store.folder import ConflictError
from distcore.checkpoint.store.problems import DamagedError

pytestmark = [pytest.mark.full, pytest.mark.timeout(300)]

SERVERS = {"weed": store_servers.seaweedfs, "azurite-blob": store_servers.azurite}


@pytest.fixture(scope="module", params=SERVERS)
def bucket(request):
    if not (program := shutil.which(request.param)):
        pytest.skip(f"{request.param} is not installed")
    with SERVERS[request.param](program) as url:
        yield url


def test_a_large_checkpoint_replaces_another(bucket):
    arrays = {"w": random_array(np.random.default_rng(0), (2500, 2100))}
    save(f"{bucket}/large", {"old": np.ones(3)}, 3, write=write_in_background)
    save(f"{bucket}/large", arrays, 2)
    assert_holds(f"{bucket}/large", arrays)
    assert len(open_folder(f"{bucket}/large").names()) == 3


def test_conditions_and_short_files(bucket):
    folder = open_folder(f"{bucket}/small files")
    folder.put("empty", [])
    assert (folder.read("empty", 9), folder.read("absent", 9), folder.stat("absent")) == (b"", None, None)
    folder.put_if("a", [b"1"], None, staging="")
    first = folder.stat("a")
    folder.put_if("a", [b"2"], first, staging="")
    for stale in (None, first):
        with pytest.raises(ConflictError):
            folder.put_if("a", [b"3"], stale, staging="")
    assert folder.read("a", 9) == b"2"
    with pytest.raises(DamagedError, match="truncated"):
        folder.read_range("a", 5, 1)


def test_a_run_is_pruned_and_resumed(bucket):
    for expected in (0, 3):
        with dc.init("numpy") as rt, dc.checkpoint.Manager(rt, f"{bucket}/run", every=1, keep=2) as manager:
            done, state = manager.restore({"w": np.zeros(2)})
            assert done == state["w"][0] == expected
            for step in range(done + 1, done + 4):
                manager.maybe_save(step, {"w": np.full(2, float(step))})
    assert manager.steps() == [5, 6]


def test_of_two_racing_jobs_one_is_refused(bucket):
    with Jobs() as first, Jobs() as second:
        first.start(f"{bucket}/race", [1, 3, 5], "series", False)
        second.start(f"{bucket}/race", [2, 4, 6], "series", True)
        codes = [first.wait(), second.wait()]
    assert sorted(codes) == [[0, 0], [REFUSED, REFUSED]]
    assert version_in(f"{bucket}/race") == 5 + codes.index([0, 0])
