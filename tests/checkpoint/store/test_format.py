"""The format is kept for good: `version1/` must always load, and must never be written again."""

import itertools
import json
import math
from pathlib import Path

import numpy as np
import pytest
import safetensors
import xxhash
from store_ranks import assert_holds, assert_same, save

import distcore as dc
from distcore.checkpoint import store

SAMPLE = Path(__file__).with_name("version1")
ARRAYS = {
    "blocks": (np.arange(70_000) % 251).astype("u1"),
    "empty": np.zeros((0, 3), "i4"),
    "half": np.array([1.5, -2]).astype(store.DTYPES["bfloat16"]),
    "mask": np.array([True, False, True]),
    "scalar": np.array(7),
    "w": np.arange(20, dtype="f4").reshape(5, 4),
}
VALUES = {"step": 3, "odd": (2**70, math.inf, b"\xff", {1: "é"}, [None, 1e-7])}


def write_like_the_sample(path):
    specs = {"w": dc.ShardingSpec(dc.Mesh({"x": 2, "y": 2}), ("x", "y"))}
    own = {"seed": np.arange(2, dtype="u4"), "position": {"epoch": 1}}
    save(path, ARRAYS, 4, specs, aliases={"tied": "w"}, values=VALUES, per_rank=own)


def test_the_sample_loads():
    assert_holds(SAMPLE, ARRAYS | {"tied": ARRAYS["w"]})
    with store.open_checkpoint(SAMPLE) as reader:
        assert (reader.values, reader.world_size, reader.read_rank("position", 3)) == (
            VALUES,
            4,
            {"epoch": 1},
        )
        assert_same(reader.read_rank("seed", 2), np.arange(2, dtype="u4"))
    assert_same(dc.checkpoint.read(SAMPLE)["tied"], ARRAYS["w"])


@pytest.mark.parametrize("fresh", [False, True])
def test_a_reader_that_follows_the_specification_agrees(tmp_path, fresh):
    """This uses docs/checkpoint-format.md and nothing of distcore."""
    path = tmp_path if fresh else SAMPLE
    if fresh:
        write_like_the_sample(path)
    manifest = json.loads((path / "manifest.json").read_bytes())
    recorded = manifest.pop("checksum")
    assert recorded == xxhash.xxh3_64_hexdigest(json.dumps(manifest, separators=(",", ":")).encode())
    assert list(manifest)[:3] == ["format", "version", "id"]

    entries = {}
    for file in manifest["files"]:
        assert file["name"] == f"ckpt_dev-{file['writer']}-of-4.{manifest['id']}.0.safetensors"
        data = (path / file["name"]).read_bytes()
        entries[file["writer"]] = dict(safetensors.deserialize(data))
        table = bytes(entries[file["writer"]]["__checksums__"]["data"])
        assert (len(data), len(table)) == (file["size"], 8 * math.ceil(len(data) / 65_544))
        assert xxhash.xxh3_64_hexdigest(table) == file["checksum"]
        body = data[: -len(table)]
        digests = (xxhash.xxh3_64_intdigest(body[n : n + 65_536]) for n in range(0, len(body), 65_536))
        assert data[-len(table) :] == table == b"".join(digest.to_bytes(8, "big") for digest in digests)

    for tensor in manifest["tensors"]:
        lengths = [[length for length, times in runs for _ in range(times)] for runs in tensor["slices"]]
        extents = [itertools.pairwise(itertools.accumulate(along, initial=0)) for along in lengths]
        cells = zip(itertools.product(*extents), manifest["writers"][tensor["writers"]], strict=True)
        whole, checksum = np.zeros(tensor["shape"], tensor["dtype"]), 0
        for number, (cell, writer) in enumerate(cells):
            entry = entries[writer][f"{tensor['key']}[{','.join(f'{a}:{b}' for a, b in cell)}]"]
            whole[tuple(slice(*extent) for extent in cell)] = np.frombuffer(
                entry["data"], whole.dtype
            ).reshape(entry["shape"])
            checksum ^= xxhash.xxh3_64_intdigest(entry["data"], seed=number)
        assert f"{checksum:016x}" == tensor["checksum"]
        assert_same(whole, ARRAYS[tensor["key"]])
