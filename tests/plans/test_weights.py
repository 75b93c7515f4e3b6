import json

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

from distcore.cli.saved_models import saved_parameters
from distcore.errors import DistcoreError
from distcore.parameters import Use

INDEX = "model.safetensors.index.json"
FIRST = {"h.10.attn.o_proj.weight": np.zeros((6, 8), "f4"), "h.2.attn.q_proj.weight": np.zeros((8, 6), "f2")}
SECOND = {
    "wte.weight": np.zeros((11, 6), ml_dtypes.bfloat16),
    "bn.running_mean": np.zeros(6, "f4"),
    "step": np.zeros((), "i8"),
}


def read_parameters(path):
    return saved_parameters(str(path), "")


@pytest.fixture
def folder(tmp_path):
    save_file(FIRST, tmp_path / "a.safetensors")
    save_file(SECOND, tmp_path / "b.safetensors")
    files = dict.fromkeys(FIRST, "a.safetensors") | dict.fromkeys(SECOND, "b.safetensors")
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": files}))
    config = {"architectures": ["GPT2LMHeadModel"], "n_embd": 8, "n_head": 2}
    (tmp_path / "config.json").write_text(json.dumps(config), "utf-8-sig")
    return tmp_path


def test_a_folder_reads_like_its_index(folder):
    found = read_parameters(folder)
    assert [(p.path, p.shape, p.dtype, p.trainable, p.head) for p in found] == [
        ("bn.running_mean", (6,), "float32", False, None),
        ("h.2.attn.q_proj.weight", (8, 6), "float16", True, (0, 4)),
        ("h.10.attn.o_proj.weight", (6, 8), "float32", True, (1, 4)),
        ("step", (), "int64", False, None),
        ("wte.weight", (11, 6), "bfloat16", True, None),
    ]
    assert found[-1].uses == (Use("wte", "weight", 0, 1), Use("lm_head", "weight", 1, 0))
    assert read_parameters(folder / INDEX) == found
    assert read_parameters(folder / "a.safetensors") == found[1:3]
    (folder / INDEX).unlink()
    assert read_parameters(folder) == found


def test_ties_and_kernels_by_head(tmp_path):
    tensors = {"attn.out.kernel": np.zeros((2, 4, 8)), "attn.query.kernel": np.zeros((8, 2, 4))}
    save_file(tensors | {"embed.weight": np.zeros((5, 8))}, tmp_path / "m", {"head.weight": "embed.weight"})
    assert [parameter.uses for parameter in read_parameters(tmp_path / "m")] == [
        (Use("attn.out", "kernel", 0, 2),),
        (Use("attn.query", "kernel", 0, 1),),
        (Use("embed", "weight", 0, 1), Use("head", "weight", 1, 0)),
    ]


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("a.safetensors", lambda data: data[:-1], "a.safetensors is damaged"),
        ("a.safetensors", lambda data: b"", "a.safetensors is damaged"),
        ("a.safetensors", lambda data: b"\xff" * 8 + data[8:], "a.safetensors is damaged"),
        ("a.safetensors", lambda data: b"version https://git-lfs", "Git LFS pointer"),
        (INDEX, lambda data: data.replace(b"b.safe", b"c.safe"), "c.safetensors is missing"),
        (INDEX, lambda data: data.replace(b"b.safe", b"a.safe"), "it lacks"),
        (INDEX, lambda data: data.replace(b"b.safe", b"../b.safe"), "outside the index"),
        (INDEX, lambda data: b"{}", "weight_map"),
        (INDEX, lambda data: b'{"weight_map": {}}', "holds no tensors"),
        ("config.json", lambda data: data[:-1], "config.json is not a JSON object"),
        ("config.json", lambda data: b"[" * 100_000, "config.json is not a JSON object"),
        ("config.json", lambda data: b"[]", "is not a JSON object"),
    ],
)
def test_damage_is_named(folder, name, damage, message):
    (folder / name).write_bytes(damage((folder / name).read_bytes()))
    with pytest.raises(DistcoreError, match=message):
        read_parameters(folder)


def test_a_folder_must_hold_one_model(tmp_path):
    with pytest.raises(DistcoreError, match="no files of safetensors"):
        read_parameters(tmp_path)
    for name in ("a", "b"):
        save_file(FIRST, tmp_path / f"{name}.safetensors")
    with pytest.raises(DistcoreError, match="Name one file"):
        read_parameters(tmp_path)
