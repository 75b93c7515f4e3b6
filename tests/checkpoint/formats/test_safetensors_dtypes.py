"""Every dtype that a safetensors file can have."""

import json
import struct

import ml_dtypes
import numpy as np
import pytest
import safetensors

import distcore as dc
from distcore.checkpoint.store import open_checkpoint, packing

SMALL_FLOATS = {
    "F4": ("float4_e2m1fn", 4),
    "F6_E2M3": ("float6_e2m3fn", 6),
    "F6_E3M2": ("float6_e3m2fn", 6),
    "F8_E8M0": ("float8_e8m0fnu", 8),
    "F8_E4M3FNUZ": ("float8_e4m3fnuz", 8),
    "F8_E5M2FNUZ": ("float8_e5m2fnuz", 8),
}


def write(path, code, codes, bits):
    data = sum(int(x) << bits * n for n, x in enumerate(codes.flat)).to_bytes(
        codes.size * bits // 8, "little"
    )
    header = json.dumps({"w": {"dtype": code, "shape": codes.shape, "data_offsets": [0, len(data)]}}).encode()
    path.write_bytes(struct.pack("<Q", len(header)) + header + data)
    return data


@pytest.mark.parametrize("code", SMALL_FLOATS)
def test_small_floats_are_read_in_parts_and_exported_unchanged(tmp_path, monkeypatch, code):
    monkeypatch.setattr(packing, "_ELEMENTS_AT_ONCE", 11)
    (name, bits), random = SMALL_FLOATS[code], np.random.default_rng(0)
    codes = random.integers(1, (1 << bits) - 1, (4, 3, 5), np.uint8)
    data = write(path := tmp_path / "a.safetensors", code, codes, bits)
    with open_checkpoint(path) as reader:
        for _ in range(50):
            box = tuple(slice(*sorted(random.integers(0, size + 1, 2).tolist())) for size in codes.shape)
            found = reader.read("w", box)
            assert found.dtype == getattr(ml_dtypes, name)
            np.testing.assert_array_equal(found.view(np.uint8), codes[box])
    dc.checkpoint.export(path, tmp_path / "b.safetensors")
    ((_, exported),) = safetensors.deserialize((tmp_path / "b.safetensors").read_bytes())
    assert (exported["dtype"], exported["shape"], bytes(exported["data"])) == (code, [4, 3, 5], data)


def test_four_bit_floats_load_into_wider_ones(tmp_path):
    write(path := tmp_path / "a.safetensors", "F4", np.arange(8), 4)
    with dc.init("numpy") as rt:
        loaded = dc.checkpoint.load(rt, path, {"w": np.zeros(8, "float32")})
    assert loaded["w"].tolist() == [0, 0.5, 1, 1.5, 2, 3, 4, 6]
