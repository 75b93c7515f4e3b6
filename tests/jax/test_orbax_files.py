"""The reader of Orbax's checkpoints, against what Orbax was given."""

import json
import shutil
import sys

import damage
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
import safetensors.numpy
import tensorstore
from flax import nnx

import distcore as dc
from distcore.checkpoint.store import open_checkpoint
from distcore.checkpoint.store.files import open_folder
from distcore.checkpoint.store.formats import zarr
from distcore.checkpoint.store.problems import Invalid

TABLE = np.random.default_rng(0).normal(size=(32, 24)).astype("float32")
ARRAYS = {
    "a.b.0": TABLE,
    "a.b.1": np.zeros(3, bool),
    "half": TABLE[0].astype(jnp.bfloat16),
    "one": np.int32(2),
}


def save(path, **options):
    tree = {"a": {"b": [jnp.asarray(TABLE), ARRAYS["a.b.1"]]}, "step": 7, "note": "text", "none": None}
    tree |= {key: jnp.asarray(ARRAYS[key]) for key in ("half", "one")}
    chunked = ocp.tree.from_flat_dict(
        dict.fromkeys(ocp.tree.to_flat_dict(tree), ocp.SaveArgs(chunk_byte_size=2048)), tree
    )
    ocp.Checkpointer(ocp.PyTreeCheckpointHandler(**options)).save(
        path, args=ocp.args.PyTreeSave(tree, chunked)
    )
    return path


@pytest.mark.parametrize("use_ocdbt", [True, False])
@pytest.mark.parametrize("use_zarr3", [True, False])
def test_every_layout_is_read(tmp_path, use_ocdbt, use_zarr3):
    path = save(tmp_path / "a", use_ocdbt=use_ocdbt, use_zarr3=use_zarr3)
    damage.assert_holds(path, {key: np.asarray(array) for key, array in ARRAYS.items()})
    with open_checkpoint(path) as reader:
        assert reader.values == {"step": 7, "note": "text", "none": None}
        assert reader.tensors["a.b.0"].slices > 1


def test_a_managers_latest_finished_step_is_read_and_exported(tmp_path):
    model = nnx.Linear(3, 2, rngs=nnx.Rngs(0))
    with ocp.CheckpointManager(tmp_path / "run") as manager:
        for step in 9, 10:
            items = {"model": nnx.state(model), "count": {"n": step}}
            manager.save(
                step, args=ocp.args.Composite(**{k: ocp.args.StandardSave(x) for k, x in items.items()})
            )
    shutil.copytree(tmp_path / "run" / "9", unfinished := tmp_path / "run" / "11.orbax-checkpoint-tmp")
    assert dc.checkpoint.read(tmp_path / "run")["count.n"] == 10
    with pytest.raises(dc.CheckpointError, match="did not finish"):
        dc.checkpoint.read(unfinished)
    (file,) = dc.checkpoint.export(tmp_path / "run", tmp_path / "out", select="model", layout="torch")
    np.testing.assert_array_equal(safetensors.numpy.load_file(file)["weight"], model.kernel[...].T)


def test_a_database_of_several_levels_is_read(tmp_path):
    config = {"max_decoded_node_bytes": 150, "max_inline_value_bytes": 2}
    store = tensorstore.KvStore.open(
        {"driver": "ocdbt", "base": f"file://{tmp_path}/", "config": config}
    ).result()
    values = {f"abc/key{n}%:": bytes(range(n % 5)) for n in range(20)}
    with tensorstore.Transaction() as transaction:
        for key, value in values.items():
            store.with_transaction(transaction)[key] = value
    with open_folder(tmp_path) as folder:
        database = zarr.Database(folder)
        assert {key: database.get(key, 8) for key in values} == values


def test_no_name_leads_out_of_the_folder(tmp_path):
    path = save(tmp_path / "a", use_ocdbt=False)
    shutil.copytree(path / "one", tmp_path / "secret")
    document = json.loads((path / "_METADATA").read_text())
    document["tree_metadata"]["('one',)"]["key_metadata"][0]["key"] = "../secret"
    (path / "_METADATA").write_text(json.dumps(document))
    with pytest.raises(dc.CheckpointError, match="outside the checkpoint's directory"):
        dc.checkpoint.read(path)
    with pytest.raises(Invalid, match="outside"):
        zarr.Files(open_folder(path)).get(f"{tmp_path}/secret/.zarray", 1000)


def test_missing_and_damaged_files_are_refused(tmp_path):
    plain, packed = save(tmp_path / "plain", use_ocdbt=False), save(tmp_path / "packed")
    for path, name in (
        (plain, "_METADATA"),
        (plain, "half/.zarray"),
        (plain, "half/0"),
        (packed, zarr.MANIFEST),
    ):
        damage.assert_survives(path, path / name, 40)
    (plain / "a.b.0" / "0.0").unlink()
    with pytest.raises(dc.CheckpointError, match=r"lacks the chunk 'a\.b\.0/0\.0'"):
        dc.checkpoint.read(plain)
    document = json.loads((plain / "half" / ".zarray").read_text())
    for change in {"shape": [1 << 50]}, {"shape": [1 << 40], "chunks": [1 << 40]}:
        (plain / "half" / ".zarray").write_text(json.dumps(document | change))
        with open_checkpoint(plain) as reader, pytest.raises(dc.CheckpointError, match="lacks the chunk"):
            reader.read("half")
    shutil.rmtree(packed / "ocdbt.process_0")
    with pytest.raises(dc.CheckpointError, match="is missing"):
        dc.checkpoint.read(packed)


def test_without_tensorstore_the_error_says_what_to_install(tmp_path, monkeypatch):
    (tmp_path / "_METADATA").write_text("{}")
    monkeypatch.setitem(sys.modules, "tensorstore", None)
    with pytest.raises(dc.CheckpointError, match="pip install tensorstore"):
        dc.checkpoint.read(tmp_path)
