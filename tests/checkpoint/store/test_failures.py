"""Saves that go wrong, and checkpoints that are damaged afterwards."""

import errno
import os
import threading

import numpy as np
import pytest
from store_ranks import assert_holds, data_files, describe, flip, on_ranks, save, write_in_background

import distcore as dc
from distcore.checkpoint import store
from distcore.checkpoint.store import files, saving
from distcore.checkpoint.store.opening import open_committed
from distcore.errors import ArgumentError, CheckpointError, CommunicationTimeoutError

OLD = {"w": np.arange(300_000, dtype="f4").reshape(300, 1000), "b": np.arange(5)}
NEW = {"w": OLD["w"] + 1, "c": np.ones(2)}
SPECS = {"w": dc.ShardingSpec(dc.Mesh({"x": 3}), ("x",))}
BOTH_WAYS = pytest.mark.parametrize("write", [store.write, write_in_background])


def attempt(path, write, arrays=NEW, timeout=30.0):
    return on_ranks(3, lambda team: write(team, path, describe(arrays, team, SPECS)), timeout)


def fill_disk(monkeypatch, is_full):
    """Make writes fail, partly done, for the files whose names `is_full` picks."""
    write = os.write

    def failing(file, data):
        if is_full(os.path.basename(os.readlink(f"/proc/self/fd/{file}"))):
            write(file, data[:10])
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return write(file, data)

    monkeypatch.setattr(os, "write", failing)


def hold_back(monkeypatch, rank):
    """Keep a rank from writing its data until the returned event is set."""
    go, write_files = threading.Event(), saving.write_files

    def held(folder, team, *rest):
        assert team.rank != rank or go.wait(30)
        return write_files(folder, team, *rest)

    monkeypatch.setattr(saving, "write_files", held)
    return go


@BOTH_WAYS
def test_saving_again_replaces_only_the_checkpoint(tmp_path, write):
    foreign = ["notes.txt", "model.safetensors", "ckpt_dev-0-of-3.safetensors", "manifest.json.tmp"]
    for name in foreign:
        (tmp_path / name).write_text(name)
    save(tmp_path, OLD, 4)
    (tmp_path / "ckpt_dev-1-of-2.0123456789abcdef.0.safetensors.tmp").write_text("of a killed save")
    assert attempt(tmp_path, write) == [None] * 3
    assert_holds(tmp_path, NEW)
    assert len(os.listdir(tmp_path)) == len(foreign) + 3 + 1
    assert all((tmp_path / name).read_text() == name for name in foreign)


def test_another_programs_manifest_is_not_overwritten(tmp_path):
    (tmp_path / "manifest.json").write_text('{"name": "an app"}')
    assert all("is not a checkpoint's manifest" in str(error) for error in attempt(tmp_path, store.write))
    assert os.listdir(tmp_path) == ["manifest.json"]


def test_a_damaged_checkpoint_can_be_overwritten(tmp_path):
    save(tmp_path, OLD)
    (tmp_path / "manifest.json").write_text("")
    assert attempt(tmp_path, store.write) == [None] * 3
    assert_holds(tmp_path, NEW)
    assert len(os.listdir(tmp_path)) == 4


def test_the_manifest_comes_after_the_data_is_synced(tmp_path, monkeypatch):
    events, fsync, replace = [], os.fsync, os.replace
    monkeypatch.setattr(os, "fsync", lambda f: (fsync(f), events.append(os.readlink(f"/proc/self/fd/{f}"))))
    monkeypatch.setattr(os, "replace", lambda old, new: (replace(old, new), events.append(new)))
    save(tmp_path / "c", NEW, 3, SPECS)
    events = [event for event in events if not event.endswith(".receipt")]
    commit = events.index(str(tmp_path / "c" / "manifest.json"))
    assert str(tmp_path) in events[:commit]
    for file in data_files(tmp_path / "c"):
        assert events.index(f"{file}.tmp") < events.index(str(file)) < commit - 2
    assert events[commit - 2] == str(tmp_path / "c")
    assert events[commit - 1].endswith(".manifest.tmp")
    assert events[commit + 1 :] == [str(tmp_path / "c")]


@BOTH_WAYS
@pytest.mark.parametrize(
    ("is_full", "named"),
    [
        (lambda name: "dev-2" in name and "safetensors" in name, "No space left"),
        (lambda name: "dev-0" in name and "safetensors" in name, "No space left"),
        (lambda name: "manifest" in name, "No space left"),
        (lambda name: "dev-1" in name, "No space left|disk may be full"),
        (lambda name: True, "No space left"),
    ],
)
def test_a_full_disk_fails_every_rank_and_spares_the_old_checkpoint(
    tmp_path, monkeypatch, write, is_full, named
):
    save(tmp_path, OLD, 2)
    before = data_files(tmp_path)
    with monkeypatch.context() as patch:
        fill_disk(patch, is_full)
        for error in attempt(tmp_path, write):
            with pytest.raises(CheckpointError, match=named):
                raise error
    assert_holds(tmp_path, OLD)
    assert data_files(tmp_path) == before
    assert not list(tmp_path.glob("*.tmp"))
    assert attempt(tmp_path, write) == [None] * 3
    assert len(os.listdir(tmp_path)) == 4


@BOTH_WAYS
def test_an_error_in_fetching_a_slice_reaches_every_rank(tmp_path, write):
    def work(team):
        slices = store.Slices.of(SPECS["w"], (3,))
        tensor = store.TensorToSave((3,), "float64", slices, lambda _: np.full(1, 1 / (team.rank - 1)))
        write(team, tmp_path, store.Contents({"w": tensor}))

    first, second, third = on_ranks(3, work)
    assert isinstance(second, ZeroDivisionError)
    assert str(first) == str(third) == "On rank 1: ZeroDivisionError: division by zero"
    assert os.listdir(tmp_path) == []


def test_a_slice_of_the_wrong_shape_is_refused(tmp_path):
    tensor = store.TensorToSave((3,), "float64", store.Slices.replicated((3,), 1), lambda _: np.ones(1))
    with pytest.raises(CheckpointError, match=r"'w\[0:3\]' should be float64 of shape \(3,\)"):
        store.write(store.CheckpointGroup(), tmp_path, store.Contents({"w": tensor}))


def test_a_bad_value_on_one_rank_fails_all(tmp_path):
    errors = on_ranks(
        2, lambda team: store.write(team, tmp_path, store.Contents(values={"v": [1, {1}][team.rank]}))
    )
    assert all(isinstance(error, ArgumentError) and "cannot hold 'v'" in str(error) for error in errors)


def test_ranks_must_save_the_same_state(tmp_path):
    def work(team):
        arrays = {"w": np.ones(2 + team.rank // 2)} | ({"extra": np.ones(1)} if team.rank == 2 else {})
        store.write(team, tmp_path, describe(arrays, team))

    for error in on_ranks(3, work):
        assert "'w' is float64 of shape (2,) on rank 0 and float64 of shape (3,) on rank 2" in str(error)
        assert "'extra' is absent on rank 0" in str(error)


@BOTH_WAYS
def test_ranks_must_see_one_directory(tmp_path, write):
    errors = on_ranks(
        2, lambda team: write(team, tmp_path / str(team.rank), describe(OLD, team)), timeout=0.2
    )
    assert all("Rank 1 does not see what rank 0 writes" in str(error) for error in errors)
    assert not list(tmp_path.glob("*/*"))


def test_a_path_that_is_a_file_is_explained(tmp_path):
    (tmp_path / "c").write_text("mine")
    assert all(isinstance(error, CheckpointError) for error in attempt(tmp_path / "c", store.write))
    assert (tmp_path / "c").read_text() == "mine"


def test_a_background_save_keeps_the_old_values(tmp_path, monkeypatch):
    go = hold_back(monkeypatch, 0)
    weight, seed, position = np.zeros((4, 3)), np.zeros(2), [0]
    contents = describe(
        {"w": weight}, store.CheckpointGroup(), values={"p": position}, per_rank={"seed": seed}
    )
    future = store.write_async(store.CheckpointGroup(), tmp_path, contents)
    weight[:], seed[:], position[0] = 1, 1, 1
    assert not future.done()
    go.set()
    future.result(30)
    with store.open_checkpoint(tmp_path) as reader:
        assert (reader.read("w").any(), reader.read_rank("seed", 0).any(), reader.values) == (
            0,
            0,
            {"p": [0]},
        )


def test_background_saves_to_one_path_finish_in_order(tmp_path):
    with dc.init("numpy") as rt:
        for arrays in [OLD, NEW] * 3:
            dc.checkpoint.save_async(rt, tmp_path, arrays)
    assert_holds(tmp_path, NEW)


@pytest.mark.parametrize("stuck", [0, 2])
def test_a_background_save_does_not_wait_for_ever(tmp_path, monkeypatch, stuck):
    save(tmp_path, OLD)
    go = hold_back(monkeypatch, stuck)
    pending = on_ranks(3, lambda team: store.write_async(team, tmp_path, describe(NEW, team, SPECS)), 0.2)
    errors = [future.exception(30) for rank, future in enumerate(pending) if rank != stuck]
    assert_holds(tmp_path, OLD)
    go.set()
    assert isinstance(errors[0], CommunicationTimeoutError)
    assert all(f"Rank {stuck} did not finish saving" in str(error) for error in errors)
    # A late rank 0 finds every file and commits; any other finds that rank 0 has given up.
    assert_holds(tmp_path, OLD if pending[stuck].exception(30) else NEW)
    assert (pending[stuck].exception() is None) == (stuck == 0)


def test_an_open_checkpoint_stays_readable_while_it_is_replaced(tmp_path):
    save(tmp_path, OLD)
    with store.open_checkpoint(tmp_path) as reader:
        reader.read("b")
        save(tmp_path, NEW)
        assert np.array_equal(reader.read("w"), OLD["w"])


def make_pipe(file):
    file.unlink()
    os.mkfifo(file)


DAMAGE = {
    "is missing": lambda file: file.unlink(),
    " is missing": make_pipe,
    "is truncated": lambda file: os.truncate(file, file.stat().st_size - 1),
    "it has 0 bytes": lambda file: os.truncate(file, 0),
    "is too long": lambda file: file.write_bytes(file.read_bytes() + b"\0"),
    "bytes 0 to 65536 do not match": lambda file: flip(file, 20),
    r"do not match their checksum \(in \['w\[100:200,0:1000\]'": lambda file: flip(file, 200_000),
    "table of checksums": lambda file: flip(file, -1),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_damaged_file_is_named(tmp_path, message):
    save(tmp_path, {"w": OLD["w"]}, 3, SPECS)
    file = data_files(tmp_path)[1]
    DAMAGE[message](file)
    with store.open_checkpoint(tmp_path) as reader:
        out = np.zeros_like(OLD["w"])
        with pytest.raises(CheckpointError, match=f"{file}.*{message}"):
            reader.read("w", out=out)
        assert np.all((out == 0) | (out == OLD["w"]))
        assert np.array_equal(reader.read("w", (slice(200, 300),)), OLD["w"][200:])
        assert [str(file) in problem for problem in reader.verify()] == [True]


def test_files_cannot_be_swapped(tmp_path):
    save(tmp_path / "a", OLD)
    save(tmp_path / "b", {key: array + 1 for key, array in OLD.items()})
    data_files(tmp_path / "b")[0].replace(data_files(tmp_path / "a")[0])
    with store.open_checkpoint(tmp_path / "a") as reader, pytest.raises(CheckpointError, match="table"):
        reader.read("b")


def test_a_missing_manifest_is_named(tmp_path):
    save(tmp_path, OLD)
    (tmp_path / "manifest.json").unlink()
    with pytest.raises(CheckpointError, match=r"manifest\.json is missing"):
        store.open_checkpoint(tmp_path)


def test_any_flipped_bit_is_found(tmp_path):
    save(tmp_path, OLD, 3, SPECS, per_rank={"seed": np.arange(9)})
    rng = np.random.default_rng(0)

    def complaints():
        with open_committed(files.open_folder(tmp_path)) as reader:
            return reader.verify()

    assert not complaints()
    for file in data_files(tmp_path):
        for offset in [0, -1, *rng.integers(0, file.stat().st_size, 6)]:
            flip(file, offset)
            assert str(file) in str(complaints()[0])
            flip(file, offset)
