"""A load that fails leaves its target as it was."""

import gc
import itertools
import shutil
import signal
import tracemalloc
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
from store_ranks import data_files, flip

import distcore as dc
from distcore.checkpoint import load, save
from distcore.checkpoint.state import loading, places, undo


@pytest.fixture(scope="module")
def rt():
    with dc.init("numpy", devices_per_process=2) as rt:
        yield rt


class Refusing:
    state_dict = dict

    def load_state_dict(self, state):
        raise KeyError("It refuses.")


def state_of(rt, n, size=40_000):
    values = np.arange(size, dtype=np.float32) + n
    spec = dc.ShardingSpec(rt.mesh(data=-1), ("data",))
    return {
        "sharded": rt.shard(values, spec),
        "zeros": values * n,
        "whole": values,
        "overlap": values[5:-5:2],
    }


def assert_is(rt, state, n, size=40_000):
    np.testing.assert_equal(
        *({k: np.asarray(x) for k, x in s.items()} for s in (state, state_of(rt, n, size)))
    )


@pytest.mark.parametrize("error", [dc.CheckpointError, KeyboardInterrupt, MemoryError])
def test_a_failure_at_any_read_is_undone(rt, tmp_path, monkeypatch, error):
    save(rt, tmp_path, state_of(rt, 1))
    read = dc.checkpoint.store.Reader.read
    for failing in itertools.count():
        calls, like = itertools.count(), state_of(rt, 0)

        def failing_read(*args, calls=calls, failing=failing, **options):
            result = read(*args, **options)
            if next(calls) == failing:
                raise error
            return result

        monkeypatch.setattr(dc.checkpoint.store.Reader, "read", failing_read)
        try:
            load(rt, tmp_path, like)
        except error:
            assert_is(rt, like, 0)
        else:
            break
    assert failing == 5
    assert_is(rt, like, 1)


def test_damage_is_found_before_a_large_state_changes(rt, tmp_path, monkeypatch):
    monkeypatch.setattr(undo, "IN_MEMORY_BYTES", 1000)
    save(rt, tmp_path, state_of(rt, 1))
    (file,) = data_files(tmp_path)
    for offset in range(70_000, file.stat().st_size, 70_000):
        flip(file, offset)
        with pytest.raises(dc.CheckpointError, match="checksum") as caught:
            load(rt, tmp_path, like := state_of(rt, 0))
        assert_is(rt, like, 0)
        assert not hasattr(caught.value, "__notes__")
        flip(file, offset)


def test_an_object_refuses_before_a_large_state_changes(rt, tmp_path, monkeypatch):
    monkeypatch.setattr(undo, "IN_MEMORY_BYTES", 1000)
    monkeypatch.setattr(undo, "ON_DISK_BYTES", 0)
    save(rt, tmp_path, [state_of(rt, 1), Refusing()])
    with pytest.raises(KeyError):
        load(rt, tmp_path, [like := state_of(rt, 0), Refusing()])
    assert_is(rt, like, 0)


def test_the_large_state_of_an_object_that_refuses_is_kept_on_disk(rt, tmp_path, monkeypatch):
    monkeypatch.setattr(undo, "IN_MEMORY_BYTES", 1000)
    size, owner = 1 << 21, Refusing()
    owner.state_dict = lambda: state_of(rt, 1, size)
    save(rt, tmp_path, [owner])
    like = state_of(rt, 0, size)
    owner.state_dict = lambda: like
    tracemalloc.start()
    with pytest.raises(KeyError):
        load(rt, tmp_path, [owner])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert_is(rt, like, 0, size)
    assert peak < 6 << 20


@pytest.mark.parametrize("in_object", [False, True])
@pytest.mark.parametrize("presses", [1, 2])
def test_ctrl_c_waits_until_a_large_state_is_whole(rt, tmp_path, monkeypatch, presses, in_object):
    def held(state):
        return SimpleNamespace(state_dict=state.copy, load_state_dict=state.update) if in_object else state

    monkeypatch.setattr(undo, "IN_MEMORY_BYTES", 1000)
    monkeypatch.setattr(undo, "ON_DISK_BYTES", 1000)
    save(rt, tmp_path, held(state_of(rt, 1)))
    fill, calls = places.Place.fill, itertools.count()

    def interrupted(*arguments):
        if next(calls) < presses:
            signal.raise_signal(signal.SIGINT)
        return fill(*arguments)

    monkeypatch.setattr(places.Place, "fill", interrupted)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt, match="in full" if presses == 1 else "partly loaded"):
        load(rt, tmp_path, held(like := state_of(rt, 0)))
    assert signal.signal(signal.SIGINT, previous) is signal.default_int_handler
    if presses == 1:
        assert_is(rt, like, 1)


def test_verified_files_may_be_pruned(rt, tmp_path, monkeypatch):
    class Pruning(Refusing):
        def load_state_dict(self, state):
            assert len(data_files(tmp_path / "c")) == 200
            shutil.rmtree(tmp_path / "c")

    monkeypatch.setattr(dc.checkpoint.store.writing, "MAX_FILE_ENTRIES", 1)
    save(rt, tmp_path / "c", [[np.full(40_000, n, "f") for n in range(200)], Pruning()])
    load(rt, tmp_path / "c", [arrays := list(np.zeros((200, 40_000), "f")), Pruning()])
    assert all((array == n).all() for n, array in enumerate(arrays))


@pytest.mark.filterwarnings("error")
def test_a_cast_that_overflows_complains_after_the_load(rt, tmp_path):
    save(rt, tmp_path, [np.full(2, 1e30), np.ones(2)])
    with pytest.raises(RuntimeWarning, match="overflow"):
        load(rt, tmp_path, like := [np.zeros(2, "f2"), np.zeros(2)], cast=True)
    np.testing.assert_equal(like, [np.full(2, np.inf), np.ones(2)])


class Damaging(Refusing):
    """Changes a bit of the checkpoint between its verification and the overwriting of the tensors."""

    def __init__(self, folder):
        self.folder = folder

    def load_state_dict(self, state):
        if self.folder is not None:
            flip(data_files(self.folder)[0], 400_000)
        self.folder = None


def test_a_read_that_fails_after_the_verification_is_tried_again(rt, tmp_path, monkeypatch):
    monkeypatch.setattr(undo, "IN_MEMORY_BYTES", 1000)
    save(rt, tmp_path, [state_of(rt, 1), Refusing()])
    pauses = []
    monkeypatch.setattr(loading.time, "sleep", lambda s: pauses.append(Damaging(tmp_path).load_state_dict(s)))
    load(rt, tmp_path, [like := state_of(rt, 0), Damaging(tmp_path)])
    assert_is(rt, like, 1)
    assert len(pauses) == 1


@pytest.mark.parametrize("call", ["restore", "follow"])
def test_a_partly_loaded_state_is_reported_and_never_saved(rt, tmp_path, monkeypatch, call):
    monkeypatch.setattr(undo, "IN_MEMORY_BYTES", 1000)
    monkeypatch.setattr(loading, "_RETRY_SECONDS", [0])
    with dc.checkpoint.Manager(rt, tmp_path, keep=2) as manager:
        manager.save(1, [state_of(rt, 1), Refusing()])
        manager.finish(2, [state_of(rt, 2), Refusing()])
        like = [state_of(rt, 0), Damaging(manager.path(2))]
        with pytest.raises(dc.CheckpointError, match=r"(?s)had been verified.*checksum.*partly loaded"):
            manager.restore(like) if call == "restore" else list(manager.follow(like, after=1))
        for attempt in (
            lambda: manager.save(3, like),
            lambda: save(rt, manager.path(1), like),
            lambda: dc.checkpoint.save_async(rt, manager.path(1), {"renamed": like[0]}),
        ):
            with pytest.raises(dc.CheckpointError, match="partly loaded, and nothing was saved"):
                attempt()
        save(rt, tmp_path / "new", state_of(rt, 0))
        assert manager.restore(like, step=1)[0] == 1
        assert_is(rt, like[0], 1)
        manager.save(3, like)


def test_an_input_position_is_put_back(rt, tmp_path):
    batches = list(np.arange(8).reshape(4, 2))
    next(iter(feed := rt.shard_batches(batches)))
    save(rt, tmp_path, [feed, Refusing()])
    with pytest.raises(KeyError):
        load(rt, tmp_path, [feed := rt.shard_batches(batches), Refusing()])
    assert len(list(feed)) == 4


def test_a_load_keeps_nothing_of_its_target_alive(rt, tmp_path):
    save(rt, tmp_path, {"w": np.ones(2), "grown": [np.ones(2)]})
    gc.disable()
    try:
        old = weakref.ref(load(rt, tmp_path, {"w": np.zeros(2), "grown": None})["w"])
        assert old() is None
    finally:
        gc.enable()
