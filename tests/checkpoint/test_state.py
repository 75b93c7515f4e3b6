"""`save`, `load` and `read`, with no framework."""

import collections
import dataclasses
import itertools
import json
import math
import pathlib
import random
import subprocess
import sys
import tracemalloc
from typing import NamedTuple

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
from stateful import Stateful

import distcore as dc
from distcore.checkpoint import load, read, save, save_async, store
from distcore.testing import CHECKPOINT_SUITE, check_names, run_checks

GRID = np.arange(12, dtype=np.float32).reshape(3, 4)


@pytest.fixture
def rt():
    with dc.init("numpy", devices_per_process=4) as rt:
        yield rt


@pytest.fixture(scope="module")
def report():
    return run_checks("numpy", CHECKPOINT_SUITE, devices_per_process=6, timeout=120)


@pytest.mark.parametrize("name", check_names(CHECKPOINT_SUITE))
def test_conformance(report, name):
    report.require(name)


def split(rt, array, *dims):
    return rt.shard(array, dc.ShardingSpec(rt.mesh(data=-1), dims))


@pytest.mark.parametrize(
    "value",
    [
        *(None, True, -(2**200), 0.1, -math.inf, 1 - 2j, "é\n\0", b"\xff", pathlib.Path("a/b")),
        *([], (1, [2.0]), {3, "x"}, frozenset([(1, 2)]), {1: {"@tensor": "x"}}, [{"$int": 1}], {}),
        *(collections.Counter({5: 2}), collections.deque([1], 3), [np.float16(1.5), np.int8(3)]),
    ],
    ids=ascii,
)
def test_a_plain_value_comes_back_with_its_type(rt, tmp_path, value):
    save(rt, tmp_path, {"bare": value, "object": Stateful({"inner": value})})
    loaded = load(rt, tmp_path, {"bare": "old", "object": Stateful()})
    for found in loaded["bare"], loaded["object"].state["inner"]:
        assert (found, type(found)) == (value, type(value))
        assert isinstance(value, set) or repr(found) == repr(value)


def test_containers_keep_their_kinds_and_give_their_names(rt, tmp_path):
    class Pair(NamedTuple):
        left: object
        right: object

    @dataclasses.dataclass(frozen=True)
    class Frozen:
        step: int

    def state(n):
        return {"a": Pair(GRID * n, [np.float32(n), {7: GRID + n}]), "b": Frozen(n), "text": str(n)}

    save(rt, tmp_path, state(2))
    assert sorted(read(tmp_path)) == ["a.left", "a.right.0", "a.right.1.7", "b.step"]
    like = state(0)
    loaded = load(rt, tmp_path, like)
    assert repr(loaded) == repr(like) == repr(state(2))


def test_what_was_empty_at_the_start_takes_what_it_grew_into(rt, tmp_path):
    save(rt, tmp_path, {"best": {"loss": 0.5, "at": {"step": 3}}, "log": [1, 2], "mean": GRID, "gone": None})
    loaded = load(rt, tmp_path, {"best": {}, "log": [], "mean": None, "never": None})
    np.testing.assert_array_equal(loaded.pop("mean"), GRID)
    assert loaded == {"best": {"loss": 0.5, "at": {"step": 3}}, "log": [1, 2], "never": None}


def test_numbers_and_scalars_stand_for_each_other(rt, tmp_path):
    save(rt, tmp_path, {"a": 3, "b": np.array(4, np.int32), "c": 0.1})
    loaded = load(rt, tmp_path, {"a": np.zeros((), np.int32), "b": 0, "c": np.float32(0)})
    assert repr(loaded) == repr({"a": np.array(3, np.int32), "b": 4, "c": np.float32(0.1)})


def test_an_objects_tensors_keep_their_layout_or_are_made_anew(rt, tmp_path):
    save(rt, tmp_path, Stateful({"split": split(rt, GRID, "data"), "grown": [GRID, GRID[0]]}))
    target = load(rt, tmp_path, Stateful({"split": split(rt, 0 * GRID, None, "data"), "grown": [GRID[:0]]}))
    assert rt.spec_of(target.state["split"]).dims == (None, "data")
    np.testing.assert_equal(
        [np.asarray(target.state["split"]), *target.state["grown"]], [GRID, GRID, GRID[0]]
    )


def test_a_tie_is_stored_once_and_slices_of_one_buffer_stay_distinct(rt, tmp_path):
    save(rt, tmp_path, {"a": GRID, "b": GRID, "top": GRID[:1], "odd": GRID[1:, ::-2]})
    with store.open_checkpoint(tmp_path) as reader:
        assert reader.aliases == {"b": "a"}
    tied, buffer = 0 * GRID, 0 * GRID
    loaded = load(rt, tmp_path, {"a": tied, "b": tied, "top": buffer[:1], "odd": buffer[1:, ::-2]})
    assert loaded["a"] is loaded["b"] is tied
    np.testing.assert_equal([tied, read(tmp_path)["b"]], [GRID, GRID])
    np.testing.assert_equal(buffer, GRID * [[1, 1, 1, 1], [0, 1, 0, 1], [0, 1, 0, 1]])


def test_a_tie_is_not_loaded_from_two_different_tensors(rt, tmp_path):
    tied = 0 * GRID
    save(rt, tmp_path, {"a": GRID, "b": GRID + 1})
    with pytest.raises(dc.CheckpointError, match="'b' is tied to 'a'"):
        load(rt, tmp_path, {"a": tied, "b": tied})
    save(rt, tmp_path, {"a": GRID, "b": GRID.copy()})
    np.testing.assert_equal(load(rt, tmp_path, {"a": tied, "b": tied})["b"], GRID)


def test_only_casts_that_keep_every_value_are_made_unasked(rt, tmp_path):
    save(
        rt,
        tmp_path,
        {"half": GRID.astype(ml_dtypes.bfloat16), "full": GRID + 0.001, "count": np.int64(2**40)},
    )
    like = {"half": 0 * GRID, "full": np.zeros((3, 4), np.float16), "count": np.int32(0)}
    with pytest.raises(dc.CheckpointError, match=r"2 misshapen.*\n.*'full' is float16.*\n.*'count' is int32"):
        load(rt, tmp_path, like)
    loaded = load(rt, tmp_path, like | {"count": 0}, cast=True)
    np.testing.assert_equal([loaded["half"], loaded["full"]], [GRID, (GRID + 0.001).astype(np.float16)])


def test_parts_can_be_renamed_left_out_and_kept(rt, tmp_path):
    save(rt, tmp_path, {"net": {"a": 1, "b": {"c": 2}}, "network": 3, "old": {"x": 4}})
    like = {"model": {"a": 0}, "c": 0, "new": {"y": 9}}
    options = {"rename": {"net": "model", "net.b": "", "old": None}, "allow_extra": "net*"}
    assert load(rt, tmp_path, like, allow_missing=["new"], **options) == like | {"model": {"a": 1}, "c": 2}
    assert load(rt, tmp_path, {"NETWORK": 0}, rename=str.upper, allow_extra=True) == {"NETWORK": 3}
    with pytest.raises(dc.ArgumentError, match="for both"):
        load(rt, tmp_path, {}, rename=lambda name: "same")


def test_one_framework_takes_names_as_they_are(rt, tmp_path):
    save(rt, tmp_path, {"w": GRID})
    with pytest.raises(dc.CheckpointError, match=r"(?s)missing.*'weight'.*extra.*'w'"):
        load(rt, tmp_path, {"weight": GRID.T.copy()})


def test_a_hugging_face_folder_loads_into_shards_and_comes_back(rt, tmp_path):
    tensors = {
        "tokens.weight": GRID,
        "mlp.weight": GRID + 1,
        "h.c_fc.weight": GRID + 2,
        "norm.weight": GRID[0],
    }
    files = {name: f"model-{number}.safetensors" for number, name in enumerate(tensors)}
    for name, file in files.items():
        safetensors.numpy.save_file({name: tensors[name]}, tmp_path / file)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    wanted = {
        "tokens.embedding": GRID,
        "mlp.kernel": GRID.T + 1,
        "h.c_fc.kernel": GRID + 2,
        "norm.scale": GRID[0],
    }
    model = load(rt, tmp_path, {name: split(rt, 0 * array, "data") for name, array in wanted.items()})
    (file,) = dc.checkpoint.export_model(rt, tmp_path / "out", model)
    np.testing.assert_equal(safetensors.numpy.load_file(file), wanted)
    assert not list(tmp_path.glob("*.partial"))


@pytest.mark.parametrize(
    ("state", "problem"),
    [
        ({"a": {"f": print}}, "'a.f'.*nothing is pickled"),
        ({"a": Stateful({"f": [object()]})}, "'a'.*'f.0' is a object"),
        ({"a.b": 1, "a": {"b": 2}}, "both named 'a.b'"),
        ({"a": np.array(["text"])}, "'a', of dtype str"),
        ({"a": {1: GRID, "1": GRID}}, "not distinct"),
    ],
)
def test_what_cannot_be_saved_is_named(rt, tmp_path, state, problem):
    with pytest.raises(dc.ArgumentError, match=problem):
        save(rt, tmp_path, state)
    assert not list(tmp_path.iterdir())


def test_a_model_exported_to_the_home_directory_leaves_nothing_else(rt, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    dc.checkpoint.export_model(rt, "~/model.safetensors", {"w": np.ones(3)})
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["home", "model.safetensors"]


def test_a_state_that_contains_itself_is_refused(rt, tmp_path):
    loop = []
    loop += [loop] * 9
    for state in loop, Stateful(loop):
        with pytest.raises(dc.ArgumentError, match="contains itself"):
            save(rt, tmp_path, state)


@pytest.mark.parametrize(
    "options",
    [
        {"rename": 3},
        {"rename": {"a": 1}},
        {"transform": np.sin},
        {"allow_extra": 1},
        {"from_rank": -1},
        {"flattened": {"fc": 3}},
    ],
)
def test_a_bad_option_is_named(rt, tmp_path, options):
    with pytest.raises(dc.ArgumentError, match=next(iter(options))):
        load(rt, tmp_path, {}, **options)


def test_a_generator_of_another_kind_is_reported(rt, tmp_path):
    save(rt, tmp_path, [np.random.Generator(np.random.Philox(0)), random.Random(0)])
    with pytest.raises(dc.CheckpointError, match=r"PCG64, and was saved as numpy\.Philox"):
        load(rt, tmp_path, [np.random.default_rng(), random.Random()])


@pytest.mark.parametrize("bits", [np.random.MT19937, np.random.Philox, np.random.SFC64, np.random.PCG64DXSM])
def test_every_numpy_generator_resumes(rt, tmp_path, bits):
    first = np.random.Generator(bits(1))
    first.random(3)
    save(rt, tmp_path, first)
    assert load(rt, tmp_path, np.random.Generator(bits(2))).random() == first.random()


def test_a_hostile_meaning_is_refused_or_harmless(rt, tmp_path):
    rng, junk = (
        random.Random(0),
        [None, True, -1, 2**70, math.nan, "", "in", [], ["in"], [["a"]], {}, {"a": 1}],
    )
    fields = ["dims", "flipped", "position", "kind", "within", "optimizer", "parameter", "scale", "random"]
    for _ in range(60):
        meaning = {rng.choice(fields): rng.choice(junk)}
        tensor = store.TensorToSave(
            (3, 4), "float32", store.Slices.replicated((3, 4), 1), GRID.__getitem__, meaning
        )
        summary = {"state": 1, "framework": "x", "optimizers": {}, "keys": {"v": meaning}}
        summary[rng.choice(["framework", "optimizers", "keys", "containers", *"abcdefg"])] = rng.choice(junk)
        value = {rng.choice(["@number", "@deque", "@tensor", "@dict", "@os", *"abcdefg"]): rng.choice(junk)}
        store.write(
            store.CheckpointGroup(), tmp_path, store.Contents({"w": tensor}, {}, {"v": value}, {}, summary)
        )
        try:
            loaded = load(rt, tmp_path, {"w": 0 * GRID, "v": 0})
        except dc.CheckpointError:
            continue
        np.testing.assert_equal(loaded["w"], GRID)


def test_a_load_and_a_save_copy_no_tensor(rt, tmp_path):
    state = {
        "rows": split(rt, np.ones((4096, 2048), np.float32), "data"),
        "whole": np.ones(1 << 23, np.float32),
    }
    tracemalloc.start()
    save(rt, tmp_path, state)
    load(rt, tmp_path, state)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4 << 20


class Reshuffled:
    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)

    def __iter__(self):
        return iter(self.rng.permutation(16).reshape(4, 4))


@pytest.mark.parametrize("taken", range(9))
def test_a_source_that_reshuffles_resumes_in_any_pass(rt, tmp_path, taken):
    def run(feed, epoch, stop):
        seen = []
        for state in ({"input": feed, "epoch": each} for each in range(epoch, 3)):
            if len(seen) == stop and stop in (0, 4):
                return save(rt, tmp_path, state)
            for batch in feed:
                seen.append(np.asarray(batch).tolist())
                if len(seen) == stop != 4:
                    return save(rt, tmp_path, state)
        return seen

    run(rt.shard_batches(Reshuffled(0)), 0, taken)
    state = load(rt, tmp_path, {"input": rt.shard_batches(Reshuffled(0)), "epoch": 0})
    state["input"].continue_pass()
    assert run(state["input"], state["epoch"], None) == run(rt.shard_batches(Reshuffled(0)), 0, None)[taken:]


def test_a_job_that_stops_after_some_steps_continues_its_pass(rt, tmp_path):
    batches, seen = list(np.arange(28).reshape(7, 4)), []
    for job in range(3):
        feed = rt.shard_batches(batches)
        next(iter(feed))  # A look at the data.
        if job:
            load(rt, tmp_path, feed).continue_pass()
        seen += map(np.asarray, itertools.islice(feed, 2))
        save(rt, tmp_path, feed)
    np.testing.assert_equal(seen, batches[:6])


@pytest.mark.parametrize("form", [lambda x: x, iter, lambda x: lambda context: x], ids=["all", "once", "own"])
def test_a_source_that_does_not_repeat_itself_is_refused(rt, tmp_path, form):
    for _ in itertools.islice(feed := rt.shard_batches(form(Reshuffled(0))), 1):
        save(rt, tmp_path, {"input": feed})
    with pytest.raises(dc.CheckpointError, match="Seed it alike"):
        list(load(rt, tmp_path, {"input": rt.shard_batches(form(Reshuffled(1)))})["input"])
    state = {"input": rt.shard_batches(form(Reshuffled(1)))}
    assert len(list(load(rt, tmp_path, state, rename={"input": None}, allow_missing="input")["input"])) == 4


def test_labels_show_the_order_of_examples_that_are_changed_at_random(rt, tmp_path):
    def source():
        return [(np.random.default_rng().random(16), np.arange(16) + start) for start in (0, 16)]

    for _ in itertools.islice(feed := rt.shard_batches(source()), 1):
        save(rt, tmp_path, feed)
    assert [np.asarray(y)[0] for _, y in load(rt, tmp_path, rt.shard_batches(source()))] == [16]


def test_a_source_that_has_become_too_short_is_refused(rt, tmp_path):
    batches = list(np.arange(12).reshape(3, 4))
    for _ in zip(range(3), feed := rt.shard_batches(batches), strict=False):
        save(rt, tmp_path, feed)
    with pytest.raises(dc.CheckpointError, match="after 12 examples, but its source ends after 8"):
        list(load(rt, tmp_path, rt.shard_batches(batches[:2])))


def test_an_iterator_resumes_but_cannot_go_back(rt, tmp_path):
    def numbers():
        return rt.shard_batches(np.full(4, n) for n in range(5))

    feed = numbers()
    next(iter(feed)), next(iter(feed))
    save(rt, tmp_path, feed)
    (resumed := load(rt, tmp_path, numbers())).continue_pass()
    assert [np.asarray(batch)[0] for batch in resumed] == [2, 3, 4]
    next(iter(feed))
    with pytest.raises(dc.CheckpointError, match="cannot go back"):
        load(rt, tmp_path, feed)


FAILING = """
import resource, signal, sys
import numpy as np
import distcore as dc

signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
rt = dc.init("numpy")
dc.checkpoint.save(rt, sys.argv[1], {"x": np.ones(3)})
resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 16, 1 << 16))
pending = dc.checkpoint.save_async(rt, sys.argv[1], {"x": np.zeros(1 << 20)})
"""


@pytest.mark.parametrize("ending", ["pending.wait()", "dc.checkpoint.load(rt, '', {})", "rt.close()", ""])
def test_a_background_failure_ends_the_program(tmp_path, ending):
    command = [sys.executable, "-c", FAILING + ending, tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == 1
    assert "File too large" in done.stderr.splitlines()[-1]
    np.testing.assert_equal(read(tmp_path), {"x": np.ones(3)})


def test_a_load_waits_for_the_save_before_it(rt, tmp_path):
    save_async(rt, tmp_path, {"x": GRID})
    np.testing.assert_equal(load(rt, tmp_path, {"x": 0 * GRID})["x"], GRID)
