"""The reader of Keras's files, against h5py."""

import sys
import zipfile

import damage
import h5py
import numpy as np
import pytest

import distcore as dc

TABLE = np.arange(35.0, dtype="float32").reshape(5, 7)


def write(path):
    with h5py.File(path, "w") as file:
        group = file.create_group("layers/dense/vars")
        group["0"], group["1"], group["2"], group["3"] = TABLE, np.int64(3), TABLE > 9, TABLE[:0]
        group.create_dataset("4", data=TABLE, compression="gzip", chunks=(2, 3))
        group["5"] = TABLE.astype(">f4")
    arrays = [TABLE, np.asarray(3), TABLE > 9, TABLE[:0], TABLE, TABLE]
    return {f"layers.dense.vars.{number}": array for number, array in enumerate(arrays)}


def test_a_file_a_folder_and_an_archive_are_read(tmp_path):
    expected = write(path := tmp_path / "model.weights.h5")
    damage.assert_holds(path, expected)
    damage.assert_holds(tmp_path, expected)
    with zipfile.ZipFile(tmp_path / "a.keras", "w") as archive:
        archive.writestr("config.json", "{}")
        archive.write(path, path.name)
    damage.assert_holds(tmp_path / "a.keras", expected)
    with pytest.raises(dc.CheckpointError, match="export_model"):
        dc.checkpoint.export(path, tmp_path / "out", layout="torch")
    path.write_bytes(path.read_bytes()[:-40])
    with pytest.raises(dc.CheckpointError, match="not a complete HDF5 file"):
        dc.checkpoint.read(path)


def link(file, other):
    file["w"] = h5py.ExternalLink(str(other), "layers/dense/vars/0")


def external(file, other):
    file.create_dataset("w", (8,), "uint8", external=[(str(other), 0, 8)])


def virtual(file, other):
    layout = h5py.VirtualLayout(TABLE.shape, "float32")
    layout[:] = h5py.VirtualSource(str(other), "layers/dense/vars/0", TABLE.shape)
    file.create_virtual_dataset("w", layout)


@pytest.mark.parametrize("refer", [link, external, virtual])
def test_data_in_another_file_is_refused(tmp_path, refer):
    write(tmp_path / "other.h5")
    with h5py.File(tmp_path / "a.weights.h5", "w") as file:
        refer(file, tmp_path / "other.h5")
    with pytest.raises(dc.CheckpointError, match="'w' is a link to data elsewhere"):
        dc.checkpoint.read(tmp_path / "a.weights.h5")


def test_a_huge_array_without_data_is_refused(tmp_path):
    with h5py.File(tmp_path / "a.weights.h5", "w") as file:
        file.create_dataset("w", (1 << 20, 1 << 20), "float32", chunks=(4, 4))[0, 0] = 1
    with pytest.raises(dc.CheckpointError, match="'w' was not written whole"):
        dc.checkpoint.read(tmp_path / "a.weights.h5")


def test_a_damaged_name_is_an_error_and_not_a_hang(tmp_path):
    with h5py.File(path := tmp_path / "a.weights.h5", "w") as file:
        file.create_group("up/vars").attrs["name"] = "up"
    data = bytearray(path.read_bytes())
    data[data.index(b"GCOL") + 48] ^= 0x80  # The size of the heap's free space
    path.write_bytes(data)
    with pytest.raises(dc.CheckpointError, match="names in it are broken"):
        dc.checkpoint.read(path)


def test_without_h5py_the_error_says_what_to_install(tmp_path, monkeypatch):
    write(tmp_path / "a.weights.h5")
    monkeypatch.setitem(sys.modules, "h5py", None)
    with pytest.raises(dc.CheckpointError, match="pip install h5py"):
        dc.checkpoint.read(tmp_path)
