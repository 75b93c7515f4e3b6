import json
import os
import re
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import safetensors
from launching import output_of
from safetensors.numpy import load_file, save_file
from store_ranks import assert_holds, data_files, flip, random_array, save

import distcore as dc
from distcore.checkpoint import store
from distcore.cli import main

RNG = np.random.default_rng(0)
MODEL = {
    "embed.weight": random_array(RNG, (301, 1024)),
    "layers.10.bias": random_array(RNG, (7,), "float16"),
    "layers.2.bias": random_array(RNG, (9,), "float64"),
    "mask": random_array(RNG, (3,), "bool"),
    "empty": np.zeros((0, 4), "i4"),
    "count": np.array(5),
}
ARRAYS = {f"model.{key}": array for key, array in MODEL.items()} | {"optimizer.m": np.ones(3, "f4")}
TIED = {"head.weight": MODEL["embed.weight"]}


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    specs = {"model.embed.weight": dc.ShardingSpec(dc.Mesh({"x": 2}), (None, "x"))}
    aliases = {"model.head.weight": "model.embed.weight"}
    save("c", ARRAYS, 2, specs, aliases=aliases, values={"step": 7}, per_rank={"seed": 1})

    def run(line):
        code = main(["checkpoint", *line.split()])
        return code, *(re.sub(" +", " ", text) for text in capsys.readouterr())

    return run


def test_show_lists_everything(run, tmp_path):
    code, out, _ = run("show c")
    assert code == 0
    assert out.splitlines() == [
        f"{tmp_path}/c: saved by 2 ranks",
        "key dtype shape size slices",
        "model.count int64 [] 8 B 1",
        "model.embed.weight float32 [301, 1024] 1.176 MiB 4",
        "model.empty int32 [0, 4] 0 B 0",
        "model.head.weight float32 [301, 1024] tied to model.embed.weight",
        "model.layers.2.bias float64 [9] 72 B 1",
        "model.layers.10.bias float16 [7] 14 B 1",
        "model.mask bool [3] 3 B 1",
        "optimizer.m float32 [3] 12 B 1",
        "seed one for each rank",
        "step = 7",
        "7 tensors, 1.176 MiB",
    ]
    document = json.loads(run("show c --json")[1])
    assert document["bytes"] == sum(array.nbytes for array in ARRAYS.values())
    assert (document["tensors"]["model.mask"]["shape"], document["values"]) == ([3], {"step": 7})


def test_keys_and_values_cannot_control_the_terminal(run):
    save("odd", {"\x1b[2J\n\u202ew": np.ones(100_000)}, values={"\x07": "\x1b]0;title\x07"})
    texts = [*run("show odd")[1:], *run("show odd --json")[1:], *run("export odd out --select x")[1:]]
    flip(data_files(Path("odd"))[0], 500_000)
    texts += run("verify odd")[1:]
    assert r"\x1b[2J\n\u202ew" in texts[0]
    assert all(line.isprintable() for text in texts for line in text.split("\n"))


def test_verify_names_every_damaged_file(run):
    code, out, err = run("verify c")
    assert (code, out.endswith("c: ok, every checksum matches\n")) == (0, True)
    assert re.search(r"Verifying: 100%.* 1.18M/1.18M", err)
    assert run("verify c -q")[2] == ""
    first, second = data_files(Path("c"))
    flip(first, 300_000)
    second.unlink()
    code, out, err = run("verify c")
    assert (code, "FAILED" in out, first.name in out, second.name in out) == (1, True, True, True)
    assert run("show c")[0] == 1


def test_a_runs_directory_stands_for_its_latest_checkpoint(run):
    for step in (9, 10):
        save(f"run/step-{step:08d}", {"w": np.array([step])})
    os.mkdir("run/step-00000011")
    flip(data_files(Path("run/step-00000009"))[0], 0)
    assert re.search(r"step-00000010: saved.*Earlier: \S*step-00000009", run("show run")[1], re.DOTALL)
    assert (run("verify run")[0], run("verify run --all")[0]) == (0, 1)
    assert run("export run w.safetensors")[0] == 0
    assert load_file("w.safetensors")["w"] == 10
    assert dc.checkpoint.read("run")["w"] == 10


@pytest.mark.parametrize("action", ["show nowhere", "verify nowhere", "export nowhere out"])
def test_a_missing_checkpoint_is_an_error(run, action):
    code, _, err = run(action)
    assert (code, "There is no checkpoint at" in err, os.path.exists("out")) == (1, True, False)


def test_export_writes_one_file(run):
    code, out, err = run("export c out/all.safetensors")
    assert (code, out.endswith("out/all.safetensors\n"), "Exporting: 100%" in err) == (0, True, True)
    np.testing.assert_equal(
        load_file("out/all.safetensors"), ARRAYS | {"model.head.weight": TIED["head.weight"]}
    )
    with safetensors.safe_open("out/all.safetensors", "numpy") as file:
        assert file.metadata() == {"format": "pt"}
    assert "has no checksums" in run("verify out")[1]


def test_export_writes_shards_with_an_index(run):
    assert run("export c out --select model --max-shard-size 1300KB")[0] == 0
    index = json.loads(Path("out/model.safetensors.index.json").read_text())
    assert set(index["weight_map"].values()) == {f"model-0000{n}-of-00002.safetensors" for n in (1, 2)}
    assert index["metadata"]["total_size"] == sum(array.nbytes for array in (MODEL | TIED).values())
    loaded = {key: load_file(f"out/{shard}")[key] for key, shard in index["weight_map"].items()}
    np.testing.assert_equal(loaded, MODEL | TIED)
    assert_holds("out", MODEL | TIED)


def test_export_replaces_a_model_only_when_asked(run):
    run("export c out --max-shard-size 1MB")
    Path("out/config.json").write_text("{}")
    code, _, err = run("export c out --select optimizer")
    assert (code, "exists" in err) == (1, True)
    assert run("export out out --overwrite")[0] == 2
    assert run("export c out --select optimizer --overwrite --dtype bfloat16")[0] == 0
    assert sorted(os.listdir("out")) == ["config.json", "model.safetensors"]
    assert_holds("out", {"m": np.ones(3, store.DTYPES["bfloat16"])})


def test_a_failed_export_leaves_nothing(run):
    flip(data_files(Path("c"))[1], 300_000)
    assert (run("export c out --max-shard-size 10")[0], os.listdir("out")) == (1, [])
    code, _, err = run("export c out --select modle")
    assert (code, "Its parts are ['model', 'optimizer']" in err) == (1, True)


def test_export_can_give_pytorchs_names_and_layouts(run):
    dense, conv, heads = (RNG.random(shape) for shape in [(3, 5), (2, 3, 4, 5), (6, 2, 4)])
    window = ["window0", "window1"]
    saved = {
        "params.dense.kernel": (dense, {"dims": ["in", "out"]}),
        "conv.kernel": (conv, {"dims": [*window, "in", "out"]}),
        "up.kernel": (conv, {"dims": [*window, "out", "in"], "flipped": True}),
        "grow.kernel": (conv, {"dims": [*window, "in", "out"], "transposed": True}),
        "query.kernel": (heads, {"dims": ["in", "out", "out"]}),
        "query.bias": (heads[0], {"dims": ["out", "out"]}),
        "table.embedding": (dense, {"dims": ["in", "out"]}),
        "norm.gamma": (dense[0], {}),
        "norm.moving_variance": (dense[1], {}),
        "dropout.seed": (dense[2], {"random": True}),
        "depthwise.kernel": (conv, {"dims": [*window, "out", "out"]}),
        "stack.dense_7.kernel": (dense, {"dims": ["in", "out"], "position": "stack.0.kernel"}),
        "linen.params.Conv_0.kernel": (conv, {"model": False}),
        "linen.params.key.kernel": (heads, {"model": False}),
        "linen.params.key.bias": (heads[0], {"model": False}),
        "linen.params.out.kernel": (heads, {"model": False}),
        "adam.mu.dense.kernel": (dense, {"model": False, "dims": ["in", "out"], "optimizer": "adam"}),
    }
    tensors = {
        key: store.TensorToSave(
            a.shape, "float64", store.Slices.replicated(a.shape, 1), a.__getitem__, {"model": True, **meaning}
        )
        for key, (a, meaning) in saved.items()
    }
    store.write(store.CheckpointGroup(), "flax", store.Contents(tensors))
    assert run("export flax out --layout torch --flattened {}")[0] == 0
    expected = {
        "dense.weight": dense.T,
        "conv.weight": conv.transpose(3, 2, 0, 1),
        "up.weight": conv.transpose(3, 2, 0, 1),
        "grow.weight": conv[::-1, ::-1].transpose(2, 3, 0, 1),
        "query.weight": heads.reshape(6, 8).T,
        "query.bias": heads[0].ravel(),
        "table.weight": dense,
        "norm.weight": dense[0],
        "norm.running_var": dense[1],
        "depthwise.weight": conv.reshape(2, 3, 1, 20).transpose(3, 2, 0, 1),
        "stack.0.weight": dense.T,
        "linen.Conv_0.weight": conv.transpose(3, 2, 0, 1),
        "linen.key.weight": heads.reshape(6, 8).T,
        "linen.key.bias": heads[0].ravel(),
        "linen.out.weight": heads.reshape(12, 4).T,
        "adam.mu.dense.kernel": dense,
    }
    assert_holds("out", expected)

    by_torch = {"state": 1, "framework": "torch", "optimizers": {}, "keys": {}}
    store.write(store.CheckpointGroup(), "torch", store.Contents(tensors, meaning=by_torch))
    assert run("export torch same --layout torch")[0] == 0
    assert_holds("same", {key: array for key, (array, _) in saved.items() if key != "dropout.seed"})


def test_export_streams(run):
    save("big", {"w": np.broadcast_to(np.arange(4096, dtype="f4"), (4096, 4096))})
    tracemalloc.start()
    try:
        assert run("export big out")[0] == 0
        assert tracemalloc.get_traced_memory()[1] < 24 << 20
    finally:
        tracemalloc.stop()
    assert (load_file("out/model.safetensors")["w"] == np.arange(4096)).all()


def test_ties_that_the_library_notes_become_aliases(run):
    save_file({"a": np.ones(2)}, "tied.safetensors", {"format": "pt", "b": "a"})
    assert "b float64 [2] tied to a" in run("show tied.safetensors")[1]
    assert_holds("tied.safetensors", {"a": np.ones(2), "b": np.ones(2)})


def test_no_framework_is_imported(run):
    script = """
import sys
from distcore.cli import main
codes = [main(["checkpoint", *line.split()]) for line in ("show c", "verify c", "export c out")]
assert codes == [0, 0, 0] and not {"torch", "jax", "tensorflow", "keras"} & set(sys.modules)
"""
    output_of(sys.executable, "-c", script, timeout=60)


def test_an_export_reorders_a_dense_layer_after_a_flattened_image_or_refuses(tmp_path):
    rng = np.random.default_rng(0)
    state = {"conv": {"kernel": rng.normal(size=(3, 3, 1, 2))}, "fc": {"kernel": rng.normal(size=(32, 5))}}
    with dc.init("numpy") as rt:
        dc.checkpoint.save(rt, tmp_path / "saved", state)
    command = ["checkpoint", "export", "-q", str(tmp_path / "saved"), str(tmp_path / "out"), "--layout=torch"]
    assert main([*command, "--flattened={}"]) == 1
    command.append("--transpose-kernel={}")
    assert main(command) == 1
    assert main([*command, "--flattened", '{"fc": {"in": 2}}']) == 0
    image = rng.normal(size=(4, 4, 2))
    weight = dc.checkpoint.read(tmp_path / "out")["fc.weight"]
    np.testing.assert_allclose(
        weight @ image.transpose(2, 0, 1).ravel(), image.ravel() @ state["fc"]["kernel"]
    )
