"""Pickles as data, without PyTorch: what is read, what is refused, and that nothing runs."""

import collections
import datetime
import io
import os
import pathlib
import pickle
import zipfile

import numpy as np
import pytest

import distcore as dc
from distcore.checkpoint.store import open_checkpoint
from distcore.checkpoint.store.formats import pickles


def archive(path, data, **members):
    with zipfile.ZipFile(path, "w") as file:
        for name, content in {"data.pkl": data, **members}.items():
            file.writestr(f"archive/{name}", content)
    return path


class Running:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("protocol", range(1, 6))
def test_plain_values_are_parsed_as_pickle_does(protocol):
    shared = [1.5, None]
    value = {"a": [shared, shared, (), (1,), (1, 2, 3, 4)], 2: {(1, "é"): True}, "big": -(1 << 70)}
    assert pickles.parse(io.BytesIO(pickle.dumps(value, protocol))) == value


@pytest.mark.parametrize("protocol", [2, 4])
def test_a_training_state_is_flattened(tmp_path, protocol):
    arrays = {
        "c": np.arange(6.0).reshape(2, 3),
        "f": np.asfortranarray(np.arange(6, dtype=">i2").reshape(2, 3)),
    }
    state = arrays | {
        "run": collections.OrderedDict(step=np.int64(3), path=pathlib.PurePosixPath("/a/b"), raw=b"\xff"),
        "when": datetime.date(2020, 1, 2),
    }
    with open_checkpoint(archive(tmp_path / "a.pt", pickle.dumps(state, protocol))) as reader:
        assert reader.values == {"run.step": 3, "run.path": "/a/b", "run.raw": b"\xff"}
        assert reader.skipped == {"when": "datetime.date"}
        for key, array in arrays.items():
            np.testing.assert_array_equal(reader.read(key), array)


def test_no_code_runs(tmp_path):
    data = pickle.dumps({"w": Running(tmp_path / "ran")}, 2)
    with pytest.raises(dc.CheckpointError, match=r"would call 'posix\.mkdir'"):
        dc.checkpoint.read(archive(tmp_path / "a.pt", data))
    (tmp_path / ".metadata").write_bytes(data)
    with pytest.raises(dc.CheckpointError, match="not the metadata of a checkpoint"):
        dc.checkpoint.read(tmp_path)
    assert not (tmp_path / "ran").exists()


DOUBLING = b"K\x01" + b"q\x00h\x00\x86" * 60


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"]q\x00h\x00a.", "contains itself"),
        (b"K\x01" + b"\x85" * 50_000 + b".", "100 levels"),
        (b"}K\x01" + b"\x85" * 50_000 + b"K\x01s.", "more than 64 parts"),
        (b"}" + DOUBLING + b"K\x01s.", "more than 64 parts"),
        (DOUBLING + b".", "repeats its parts"),
        (b"\x8e" + (1 << 60).to_bytes(8, "little") + b".", "incomplete"),
        (b"\x82\x01.", "instruction EXT1"),
    ],
    ids=["loop", "deep", "deep key", "wide key", "doubling", "long", "extension"],
)
def test_limits(tmp_path, data, message):
    with pytest.raises(dc.CheckpointError, match=message):
        dc.checkpoint.read(archive(tmp_path / "a.pt", data))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"\x1f\x8b\x08\x00", "gzip"),
        (b"PK\x03\x04 and no more", "incomplete"),
        (b"<!DOCTYPE html>", "not a file of safetensors, torch.save or Keras"),
        (pickle.dumps({}), "a plain pickle"),
    ],
)
def test_other_files_are_named_for_what_they_are(tmp_path, data, message):
    (tmp_path / "pytorch_model.bin").write_bytes(data)
    with pytest.raises(dc.CheckpointError, match=f"pytorch_model.bin .*{message}"):
        dc.checkpoint.read(tmp_path)


@pytest.mark.parametrize("name", ["pytorch_model.bin.index.json", "model.weights.json"])
@pytest.mark.parametrize("shard", ["../a.h5", "/tmp/a.h5", "s3://bucket/a.h5"])
def test_an_index_cannot_name_a_file_elsewhere(tmp_path, name, shard):
    (tmp_path / name).write_text(f'{{"weight_map": {{"w": "{shard}"}}}}')
    with pytest.raises(dc.CheckpointError, match="outside the index's directory"):
        dc.checkpoint.read(tmp_path)
