"""The readers of PyTorch's files, and traced conversions, against PyTorch."""

import argparse
import json
import pickle
import random
import threading

import damage
import numpy as np
import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from store_ranks import flip

import distcore as dc
from distcore.checkpoint.state import sources
from distcore.checkpoint.store import DTYPES, datafile, open_checkpoint
from distcore.cli import main
from distcore_torch.pretrained.tracing import lazily

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def as_array(tensor):
    bits = tensor.detach().resolve_conj().resolve_neg().clone(memory_format=torch.contiguous_format)
    dtype = DTYPES[str(tensor.dtype).removeprefix("torch.")]
    return np.frombuffer(bytes(bits.untyped_storage()), dtype).reshape(tensor.shape)


def views():
    base = torch.arange(4 * 7 * 9.0).reshape(4, 7, 9)
    return {
        "base": base,
        "tied": base,
        "parameter": torch.nn.Parameter(base + 1),
        "turned": base.permute(2, 0, 1),
        "inner": base[1:, 2:5, 3:],
        "stepped": base[:, ::2, ::2],
        "column": base[2, :, 4],
        "expanded": base[0, 0].expand(5, 9),
        "windows": base.flatten().unfold(0, 5, 2),
        "scalar": base[1, 2, 3],
        "empty": base[:0],
        "conjugate": (base * 1j).conj(),
        "negative": (base * 1j).conj().imag,
    }


def dtypes():
    return {name: torch.arange(1.0, 7).reshape(2, 3).to(getattr(torch, name)) for name in DTYPES}


@pytest.mark.parametrize("is_zip", [True, False])
def test_every_view_and_dtype_is_read(tmp_path, monkeypatch, is_zip):
    monkeypatch.setattr(datafile, "BLOCK_BYTES", 16)
    monkeypatch.setattr(datafile, "CHUNK_BYTES", 64)
    monkeypatch.setattr(datafile, "_scratch", threading.local())
    tensors = views() | dtypes()
    torch.save(tensors, path := tmp_path / "a.ckpt", _use_new_zipfile_serialization=is_zip)
    damage.assert_holds(path, {key: as_array(tensor) for key, tensor in tensors.items()})
    with open_checkpoint(path) as reader:
        assert reader.aliases == {"tied": "base"}


def test_every_dtype_of_a_distributed_checkpoint_and_of_safetensors_is_read(tmp_path):
    expected = {key: as_array(tensor) for key, tensor in dtypes().items()}
    dcp.save(dtypes(), checkpoint_id=tmp_path / "a")
    damage.assert_holds(tmp_path / "a", expected)
    dc.checkpoint.export(tmp_path / "a", tmp_path / "b")
    damage.assert_holds(tmp_path / "b", expected)
    with safetensors.safe_open(tmp_path / "b" / "model.safetensors", "pt") as file:
        assert all(as_array(file.get_tensor(key)).tobytes() == x.tobytes() for key, x in expected.items())


def test_shards_with_an_index_are_shown_exported_and_planned(tmp_path, capsys):
    state = dict(torch.nn.Sequential(torch.nn.Linear(4, 6), torch.nn.Linear(6, 2)).state_dict())
    homes = {key: f"pytorch_model-0000{int(key[0]) + 1}-of-00002.bin" for key in state}
    for name in homes.values():
        torch.save({key: x for key, x in state.items() if homes[key] == name}, tmp_path / name)
    torch.save(argparse.Namespace(lr=1), tmp_path / "training_args.bin")
    with pytest.raises(dc.CheckpointError, match="shards but no index"):
        dc.checkpoint.read(tmp_path)
    (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": homes}))
    (tmp_path / "plan.toml").write_text('[mesh]\nmodel = 2\n[rules]\n"0" = { out = "model" }\n')
    assert main(["plan", str(tmp_path / "plan.toml"), "--model", str(tmp_path)]) == 0
    assert "[3, 4]" in capsys.readouterr().out.replace("(", "[").replace(")", "]")
    assert main(["checkpoint", "show", str(tmp_path)]) == 0
    assert "4 tensors, 176 B" in capsys.readouterr().out
    assert main(["checkpoint", "export", "-q", str(tmp_path), str(tmp_path)]) == 0
    torch.testing.assert_close(safetensors.torch.load_file(tmp_path / "model.safetensors"), state)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: torch.nn.Linear(2, 2), r"Linear.*state_dict\(\)"),
        (lambda: {"w": torch.eye(2).to_sparse()}, "'w' is a sparse"),
        (lambda: {"w": torch.ones(2, dtype=torch.complex128)}, "'w' has the dtype 'complex128'"),
        (lambda: {"a.b": torch.ones(1), "a": {"b": torch.ones(1)}}, "both named 'a.b'"),
    ],
)
def test_what_is_not_weights_is_refused(tmp_path, make, message):
    torch.save(make(), tmp_path / "a.pt")
    with pytest.raises(dc.CheckpointError, match=message):
        dc.checkpoint.read(tmp_path / "a.pt")


def test_pairs_of_four_bit_floats_are_read_as_bytes(tmp_path):
    torch.save({"w": torch.arange(6, dtype=torch.uint8).view(torch.float4_e2m1fn_x2)}, tmp_path / "a.pt")
    damage.assert_holds(tmp_path / "a.pt", {"w": np.arange(6, dtype="uint8")})


def test_verify_notices_a_changed_value(tmp_path):
    torch.save({"w": torch.full((8,), 7, dtype=torch.uint8)}, path := tmp_path / "a.pt")
    path.write_bytes(path.read_bytes().replace(b"\7" * 8, b"\6" * 8))
    with open_checkpoint(path) as reader:
        assert ["does not match its checksum" in problem for problem in reader.verify()] == [True]


def test_damaged_files_are_refused(tmp_path):
    state = {"model": torch.nn.Linear(2, 2).state_dict(), "step": [1, {2}], "array": np.ones(2)}
    for name, is_zip in ("new.pt", True), ("old.pt", False):
        torch.save(state, tmp_path / name, _use_new_zipfile_serialization=is_zip)
        damage.assert_survives(tmp_path / name, tmp_path / name, 200)
    dcp.save(state, checkpoint_id=(folder := tmp_path / "distributed"))
    for name in ".metadata", "__0_0.distcp":
        damage.assert_survives(folder, folder / name, 60)


@pytest.mark.parametrize("is_distributed", [False, True])
def test_a_changed_bit_is_found_by_one_rank_before_anything_is_loaded(tmp_path, is_distributed):
    state = {"kept": torch.ones(3), "w": torch.full((6, 4), 1.5)}
    path, file = tmp_path / "a", tmp_path / ("a/__0_0.distcp" if is_distributed else "a")
    dcp.save(state, checkpoint_id=path) if is_distributed else torch.save(state, path)
    flip(file, file.read_bytes().index(state["w"].numpy().tobytes()) + 40)
    like = {key: torch.zeros_like(value) for key, value in state.items()}
    with dc.init("torch") as rt:
        for call in (
            lambda: dc.checkpoint.load(rt, path, like),
            lambda: dc.checkpoint.read(path),
            lambda: dc.checkpoint.export(path, tmp_path / "out"),
        ):
            with pytest.raises(dc.CheckpointError, match="does not match its checksum"):
                call()
        assert not any(tensor.any() for tensor in like.values())
        assert dc.checkpoint.load(rt, path, {"kept": like["kept"]}, allow_extra=True)["kept"].all()
    complaints = 0
    for start in range(0, 6, 2):
        with open_checkpoint(path) as reader:
            try:
                reader.check([("w", (slice(start, start + 2),))])
            except dc.CheckpointError:
                complaints += 1
    assert complaints == 1


def test_forged_metadata_is_refused(tmp_path):
    dcp.save({"w": torch.ones(4, 2)}, checkpoint_id=tmp_path)
    original = (tmp_path / ".metadata").read_bytes()

    def refused(change, message):
        change(metadata := pickle.loads(original))
        (tmp_path / ".metadata").write_bytes(pickle.dumps(metadata))
        with pytest.raises(dc.CheckpointError, match=message):
            dc.checkpoint.read(tmp_path)

    refused(lambda m: vars(*m.storage_data.values()).update(relative_path="../x.distcp"), "outside")
    refused(lambda m: vars(*m.storage_data.values()).update(length=1 << 40), "truncated")
    refused(lambda m: vars(m.state_dict_metadata["w"]).update(size=torch.Size([5, 2])), "do not make up")
    (tmp_path / ".metadata").unlink()
    with pytest.raises(dc.CheckpointError, match="hidden file"):
        dc.checkpoint.read(tmp_path)


def shuffle(x, draw):
    dim, other = draw.randrange(x.ndim), draw.randrange(x.ndim)
    return draw.choice(
        [
            lambda: x.transpose(dim, other).contiguous(),
            lambda: x.permute(draw.sample(range(x.ndim), x.ndim)),
            lambda: x.reshape(draw.choice([n for n in range(1, 25) if x.numel() % n == 0]), 1, -1),
            lambda: torch.cat(x.chunk(3, dim)[::-1], dim - x.ndim),
            lambda: torch.stack(x.unbind(dim), other),
            lambda: torch.stack([x, x.flip(dim) if draw.random() < 0.2 else x], dim),
            lambda: x.narrow(dim, x.shape[dim] // 3, (x.shape[dim] + 1) // 2),
            lambda: x.select(dim, -1).unsqueeze(-1),
            lambda: x.clone().mul_(2) if draw.random() < 0.2 else x,
        ]
    )()


def test_a_traced_conversion_gives_what_the_real_one_does():
    original = torch.arange(6 * 4 * 10.0).reshape(6, 4, 10)
    for seed in range(100):

        def convert(tensors, seed=seed):
            draw, x = random.Random(seed), tensors["in"]
            for _ in range(4):
                x = shuffle(x, draw)
            return {"out": x}

        expected = convert({"in": original})["out"].numpy()
        source = lazily(convert, {"in": sources.InMemory(original.numpy())})["out"]
        np.testing.assert_array_equal(sources.whole(source), expected, str(seed))
        box = tuple(slice(size // 3, size - size // 4) for size in expected.shape)
        source.read(box, out := np.empty(expected[box].shape[::-1], "float32").T)
        np.testing.assert_array_equal(out, expected[box], str(seed))
