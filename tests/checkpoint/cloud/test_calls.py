"""Every checkpoint call and command, against an S3 server."""

import collections
import multiprocessing
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import s3_server
import safetensors.numpy
from store_ranks import assert_holds, assert_same, random_array, save, write_in_background

import distcore as dc
from distcore.checkpoint import store
from distcore.checkpoint.state import undo
from distcore.checkpoint.store import cache, cloud
from distcore.checkpoint.store.files import open_folder
from distcore.cli import main
from distcore.errors import ArgumentError, CheckpointError, UnsupportedError

pytestmark = pytest.mark.timeout(120)


@pytest.fixture
def rt():
    with dc.init("numpy") as rt:
        yield rt


def state_at(step):
    return {"model": {"w": np.full((300, 70), step, "f4")}, "step": step}


def reads(server):
    return [request for request in server.requests if request.range and "safetensors" in request.path]


def test_every_call(rt, url, tmp_path):
    url += "/a b%20é#[1]"
    dc.checkpoint.save(rt, url, state_at(1))
    dc.checkpoint.save_async(rt, url + "/", state_at(2)).wait()
    np.testing.assert_equal(dc.checkpoint.load(rt, url, state_at(0)), state_at(2))
    np.testing.assert_equal(dc.checkpoint.read(url), {"model.w": state_at(2)["model"]["w"], "step": 2})
    assert len(open_folder(url).names()) == 2

    assert dc.checkpoint.export(url, f"{url}/hf", select="model") == [f"{url}/hf/model.safetensors"]
    np.testing.assert_equal(dc.checkpoint.load(rt, f"{url}/hf", state_at(0)["model"]), state_at(2)["model"])
    dc.checkpoint.export_model(rt, f"{url}/live/m.safetensors", state_at(3)["model"])
    assert open_folder(f"{url}/live").names() == ["m.safetensors"]
    dc.checkpoint.export(f"{url}/live/m.safetensors", tmp_path / "m.safetensors")
    np.testing.assert_equal(safetensors.numpy.load_file(tmp_path / "m.safetensors"), state_at(3)["model"])


@pytest.mark.parametrize("asynchronous", [False, True])
def test_a_manager_and_every_command(rt, url, capsys, asynchronous):
    with dc.checkpoint.Manager(rt, url, every=2, keep=2, asynchronous=asynchronous) as manager:
        assert manager.restore(state_at(0))[0] == 0
        for step in range(1, 6):
            manager.maybe_save(step, state_at(step))
        manager.finish(5, state_at(5))
    assert (manager.directory, manager.path(4)) == (url, f"{url}/step-00000004")
    assert sorted(open_folder(url).names()) == ["distcore-finished.json", "step-00000004", "step-00000005"]
    np.testing.assert_equal(dc.checkpoint.Manager(rt, url).restore(state_at(0)), (5, state_at(5)))
    assert [state["step"] for _, state in manager.follow(state_at(0))] == [4, 5]

    assert main(["checkpoint", "show", url]) == main(["checkpoint", "verify", "--all", url]) == 0
    assert main(["checkpoint", "export", url, f"{url}-model", "--select", "model"]) == 0
    output = capsys.readouterr().out
    assert f"{url}/step-00000005: saved by 1 rank" in output
    assert f"{url}/step-00000004: ok" in output
    np.testing.assert_equal(dc.checkpoint.read(f"{url}-model"), state_at(5)["model"])


def test_damage_is_named_and_passed_over_but_an_outage_is_not_damage(rt, server, url):
    with dc.checkpoint.Manager(rt, url) as manager:
        for step in (1, 2):
            manager.save(step, state_at(step))
    server.intercept = lambda r, go: s3_server.error(403) if "00000002/ckpt" in r.path else go()
    with pytest.raises(CheckpointError, match=r"Could not read .*step-00000002.*AWS_\*"):
        manager.restore(state_at(0))
    server.intercept = None

    folder = open_folder(manager.path(2))
    name = min(folder.names())
    data = bytearray(folder.read(name, 1 << 20))
    data[70_000] ^= 1
    folder.put(name, [data])
    with pytest.warns(RuntimeWarning, match=f"{name} is damaged: bytes 65536 to"):
        np.testing.assert_equal(manager.restore(state_at(0)), (1, state_at(1)))


@pytest.mark.parametrize("has_room", [True, False])
def test_a_large_file_goes_in_parts_and_any_box_comes_back(server, url, monkeypatch, has_room):
    if not has_room:
        monkeypatch.setattr(cache, "_FREE_SHARE", 2)
    rng = np.random.default_rng(0)
    arrays = {"w": random_array(rng, (1200, 2100)), "cube": random_array(rng, (9, 50, 70), "int16")}
    save(url, arrays)
    assert sum("partNumber" in request.query for request in server.requests) == 2
    with store.open_checkpoint(url) as reader:
        for key in [*arrays] * 5:
            box = tuple(slice(*sorted(rng.integers(0, n + 1, 2).tolist())) for n in arrays[key].shape)
            if rng.integers(2):
                reader.check([(key, box)])
            assert_same(reader.read(key, box), arrays[key][box])
    assert_holds(url, arrays)


def test_a_load_that_could_not_be_undone_needs_room_for_its_download(rt, url, monkeypatch):
    dc.checkpoint.save(rt, url, state_at(1))
    monkeypatch.setattr(cache, "_FREE_SHARE", 2)
    np.testing.assert_equal(dc.checkpoint.load(rt, url, state_at(0)), state_at(1))
    monkeypatch.setattr(undo, "IN_MEMORY_BYTES", 1000)
    with pytest.raises(CheckpointError, match=r"Nothing was loaded\. Set TMPDIR"):
        dc.checkpoint.load(rt, url, like := state_at(0))
    np.testing.assert_equal(like, state_at(0))


def test_the_cache_gives_back_any_range_that_it_was_given():
    rng, kept = np.random.default_rng(0), cache.Cache()
    data, has = rng.integers(0, 256, 400, np.uint8), np.zeros(400, bool)
    for start, length in rng.integers(1, [370, 30], (60, 2)).tolist():
        kept.write("url", start, data[start : start + length].data)
        has[start : start + length] = True
        for low, size in rng.integers(1, [350, 50], (30, 2)).tolist():
            found = kept.read_into("url", low, (out := np.zeros(size, np.uint8)).data)
            assert found == has[low : low + size].all()
            assert not found or (out == data[low : low + size]).all()
    kept.close()


def test_a_large_export_reads_from_the_store_while_it_writes_to_it(url):
    arrays = {key: random_array(np.random.default_rng(0), (1100, 1000)) for key in "abc"}
    save(url, arrays)
    dc.checkpoint.export(url, f"{url}/model")
    assert_holds(f"{url}/model", arrays)


@pytest.mark.parametrize("failing", ["source", "uploads", "partNumber=1"])
def test_an_upload_that_fails_leaves_the_old_file(server, url, failing):
    def chunks():
        yield from [bytes(1 << 20)] * 20
        assert failing != "source"

    folder = open_folder(url)
    folder.put("file", [b"old"])
    server.intercept = lambda request, go: s3_server.error(403) if failing in request.query else go()
    with pytest.raises(AssertionError if failing == "source" else CheckpointError):
        folder.put("file", chunks())
    assert folder.read("file", 9) == b"old"
    if failing == "source":
        assert [request.query[:8] for request in server.requests if request.method == "DELETE"] == [
            "uploadId"
        ]


def test_reads_are_ranged_joined_and_made_once(server, url):
    arrays = {f"small{n:03}": np.full(1000, n, "f4") for n in range(300)} | {"w": np.ones((2048, 1024), "f4")}
    save(url, arrays)
    with store.open_checkpoint(url) as reader:
        reader.read("w", (slice(0, 1),))
        server.requests.clear()
        for key in arrays.keys() - {"w"}:
            assert_same(reader.read(key), arrays[key])
        assert len(reads(server)) <= 3

        server.requests.clear()
        half = (slice(None), slice(512, 1024))
        reader.check([("w", half)])
        (request,) = reads(server)
        start, last = map(int, request.range.removeprefix("bytes=").split("-"))
        assert last + 1 - start == arrays["w"].nbytes // 2
        assert_same(reader.read("w", half), arrays["w"][half])
        assert reads(server) == [request]


@pytest.mark.parametrize("write", [store.write, pytest.param(write_in_background, marks=pytest.mark.full)])
def test_no_rank_makes_a_request_for_each_rank_in_turn(server, url, monkeypatch, write):
    """A thread's requests come one after another, so no thread's count may grow with the job."""
    counts, client = collections.Counter(), cloud.CloudFolder._store.fget

    def counted(folder):
        if sys._getframe(3).f_code.co_name != "_is_writing":  # Waiting takes as long as it takes.
            counts[threading.current_thread()] += 1
        return client(folder)

    def longest_chains(ranks):
        arrays, found = {"w": np.arange(ranks * 3.0)}, []
        specs = {"w": dc.ShardingSpec(dc.Mesh({"x": ranks}), ("x",))}
        for work in [
            *[lambda: save(f"{url}/{ranks}", arrays, ranks, specs, write, per_rank={"seed": np.ones(2)})] * 2,
            lambda: assert_holds(f"{url}/{ranks}", arrays),
            lambda: dc.checkpoint.read(f"{url}/{ranks}"),
        ]:
            counts.clear()
            work()
            found.append(max(counts.values()))
        return np.array(found)

    monkeypatch.setattr(cloud.CloudFolder, "_store", property(counted))
    server.intercept = lambda request, carry_out: (time.sleep(0.01), carry_out())[1]
    assert (longest_chains(16) - longest_chains(2)).max() < 14


def test_a_missing_bucket_is_no_reason_to_start_from_nothing(rt, server):
    with pytest.raises(CheckpointError, match=r"Could not list s3://absent/run: .*NoSuchBucket"):
        dc.checkpoint.Manager(rt, "s3://absent/run").restore(state_at(0))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_gets_an_error_and_does_not_hang(url):
    def child():
        with pytest.raises(CheckpointError, match="'spawn'"):
            open_folder(url).names()

    open_folder(url).names()
    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(30)
    assert process.exitcode == 0


@pytest.mark.parametrize("scheme", ["s3", "gs", "az"])
def test_a_url_that_went_through_pathlib_is_refused(rt, tmp_path, monkeypatch, scheme):
    monkeypatch.chdir(tmp_path)
    path = Path(f"{scheme}://bucket/run")
    for mangled in (path, str(path), path.resolve(), "out" / path / "step"):
        with pytest.raises(ArgumentError, match="Pass the URL as a string"):
            dc.checkpoint.save(rt, mangled, state_at(1))
        with pytest.raises(ArgumentError, match="Pass the URL as a string"):
            dc.checkpoint.Manager(rt, mangled)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "bad", ["s3://", "s3://key:secret@b/r", "az://b/r?sig=secret", "gs://b/../r", "x://secret"]
)
def test_a_bad_url_is_refused_without_showing_a_secret(bad):
    with pytest.raises(ArgumentError) as caught:
        open_folder(bad)
    assert "secret" not in str(caught.value)


def test_the_extra_is_named_if_it_is_missing(monkeypatch):
    monkeypatch.setitem(sys.modules, "obstore", None)
    monkeypatch.delitem(sys.modules, cloud.__name__)
    with pytest.raises(UnsupportedError, match="extra 'cloud'"):
        open_folder("gs://bucket/run")
