import collections
import json
import math
import re
import tracemalloc

import numpy as np
import pytest
import safetensors
from store_ranks import (
    assert_holds,
    assert_same,
    data_files,
    describe,
    on_ranks,
    random_array,
    save,
    write_in_background,
)

import distcore as dc
from distcore.checkpoint import store
from distcore.checkpoint.store import writing
from distcore.checkpoint.store.local import LocalFolder
from distcore.errors import ArgumentError, CheckpointError

ALONE = store.CheckpointGroup()


def random_spec(rng, mesh, ndim):
    dims = [[] for _ in range(ndim + 1)]
    for axis in rng.permutation(mesh.axis_names):
        dims[rng.integers(ndim + 1)].append(str(axis))
    return dc.ShardingSpec(mesh, [tuple(axes) or None for axes in dims[:ndim]])


def random_box(rng, shape):
    return tuple(
        slice(*sorted(rng.integers(0, size + 1, 2))) if rng.random() < 0.7 else slice(None) for size in shape
    )


@pytest.fixture
def bytes_read(monkeypatch):
    lengths, read_into = [], LocalFolder.read_into

    def counting(self, name, offset, buffer):
        lengths.append(len(buffer))
        read_into(self, name, offset, buffer)

    monkeypatch.setattr(LocalFolder, "read_into", counting)
    return lengths


@pytest.mark.parametrize("seed", range(12))
def test_any_layout_comes_back_in_any_box(tmp_path, seed):
    rng = np.random.default_rng(seed)
    sizes = rng.integers(1, 4, 2).tolist()
    mesh = dc.Mesh(dict(zip("xy", sizes, strict=True)), rng.permutation(math.prod(sizes)))
    per_process = int(rng.choice([1, sizes[0]]))
    shapes = [tuple(rng.integers(0, 8, rng.integers(5)).tolist()) for _ in store.DTYPES]
    shapes += [(700_001,), (3, 300_001), (401, 2999), (5, 3, 70_001), (70, 61, 301), (200_001, 3)]
    dtypes = [*store.DTYPES, *rng.choice(["float32", "bfloat16", "int64"], 6)]
    arrays = {f"t{n}": random_array(rng, *pair) for n, pair in enumerate(zip(shapes, dtypes, strict=True))}
    specs = {key: random_spec(rng, mesh, array.ndim) for key, array in arrays.items()}
    write = write_in_background if seed % 2 else store.write
    save(tmp_path, arrays, mesh.size // per_process, specs, write, devices_per_process=per_process)

    assert_holds(tmp_path, arrays)
    with store.open_checkpoint(tmp_path) as reader:
        for key, array in arrays.items():
            for box in (random_box(rng, array.shape) for _ in range(4)):
                wanted = np.asarray(array[box])
                assert_same(reader.read(key, box), wanted)
                transposed = np.empty(wanted.shape[::-1], wanted.dtype).T
                assert reader.read(key, box, out=transposed) is transposed
                assert_same(transposed, wanted)

    written = collections.Counter()
    for file in data_files(tmp_path):
        for name, entry in safetensors.deserialize(file.read_bytes()):
            if name != "__checksums__":
                key, extents = re.fullmatch(r"(.*)\[(.*)\]", name).groups()
                box = tuple(slice(*map(int, e.split(":"))) for e in extents.split(",") if e)
                assert entry["data"] == arrays[key][box].tobytes()
                written[key] += len(entry["data"])
    assert written == collections.Counter({key: array.nbytes for key, array in arrays.items()})


def test_views_and_byte_orders_are_saved_by_value(tmp_path):
    base = np.arange(600 * 1000, dtype="f4").reshape(600, 1000)
    views = {
        "transposed": base.T,
        "reversed": base[::-1, ::-3],
        "broadcast": np.broadcast_to(base[0], (400, 1000)),
        "top": base[:300],
        "bottom": base[300:],
    }
    save(tmp_path, views | {"big-endian": base.astype(">f4")})
    assert_holds(tmp_path, views | {"big-endian": base})


def test_reading_casts_to_the_given_array(tmp_path):
    save(tmp_path, {"w": np.arange(6).astype(store.DTYPES["bfloat16"])})
    padded = np.full(8, -1, "f4")
    with store.open_checkpoint(tmp_path) as reader:
        reader.read("w", (slice(1, 6),), out=padded[:5])
    assert padded.tolist() == [1, 2, 3, 4, 5, -1, -1, -1]


def test_tied_weights_are_stored_once(tmp_path):
    table = np.arange(300_000, dtype="f4")
    save(tmp_path, {"embed": table}, 2, aliases={"head": "embed"})
    assert_holds(tmp_path, {"embed": table, "head": table})
    assert sum(file.stat().st_size for file in data_files(tmp_path)) < 1.01 * table.nbytes
    with store.open_checkpoint(tmp_path) as reader:
        assert reader.aliases == {"head": "embed"}


def test_plain_values_and_meanings_keep_their_types(tmp_path):
    values = {
        "numbers": [0, -(2**63), 2**64, -(7**200), 0.1, -0.0, 1e308, math.inf, -math.inf, math.nan, True],
        "text": ["", 'a"\\[{' * 200, "\\", "é\U0001f600\x00", b"\xff\x00"],
        "nest": {"a": (1, [2, ()]), "b": {3: None, (1, "x"): {}}, "c": {"$tuple": [1]}},
    }
    tensor = store.TensorToSave((), "int8", store.Slices.replicated((), 1), lambda _: np.int8(3), ("in", 1))
    store.write(ALONE, tmp_path, store.Contents({"t": tensor}, values=values, meaning={"by": "test"}))
    with store.open_checkpoint(tmp_path) as reader:
        assert repr(reader.values) == repr(values)
        assert (reader.tensors["t"].meaning, reader.meaning) == (("in", 1), {"by": "test"})


@pytest.mark.parametrize("write", [store.write, write_in_background])
def test_each_rank_keeps_its_own_state(tmp_path, write):
    def own(rank):
        return {"generator": np.arange(rank, dtype="u1"), "position": {"file": rank}}

    def work(team):
        write(team, tmp_path, store.Contents(values={"rank": team.rank}, per_rank=own(team.rank)))

    assert on_ranks(3, work) == [None] * 3
    with store.open_checkpoint(tmp_path) as reader:
        assert (reader.world_size, reader.values, reader.verify()) == (3, {"rank": 0}, [])
        for rank in range(3):
            assert_same(reader.read_rank("generator", rank), own(rank)["generator"])
            assert reader.read_rank("position", rank) == {"file": rank}
        with pytest.raises(ArgumentError, match="saved by 3 ranks"):
            reader.read_rank("position", 3)


def test_odd_keys_stay_distinct(tmp_path):
    keys = ["", "a", "a[]", "a[0:1]", "__metadata__", "__checksums__", "../x", "a@rank", "é\n\x1b"]
    arrays = {key: np.full((1,) * (n % 2), n) for n, key in enumerate(keys)}
    save(tmp_path, arrays, 2)
    assert_holds(tmp_path, arrays)


def test_an_empty_state_is_a_checkpoint(tmp_path):
    save(tmp_path / "a" / "b", {}, 2)
    assert_holds(tmp_path / "a" / "b", {})


def test_a_large_share_goes_into_several_files(tmp_path, monkeypatch):
    monkeypatch.setattr(writing, "MAX_FILE_BYTES", 1000)
    arrays = {f"t{n}": np.full(100 * (n % 4 + 1), n, "f4") for n in range(12)}
    save(tmp_path, arrays, 2, per_rank={"r": np.arange(500)})
    assert len(data_files(tmp_path)) > 6
    assert_holds(tmp_path, arrays)


@pytest.mark.parametrize("saved", [("x", None), (None, "x"), ()])
@pytest.mark.parametrize("loaded", [("x", None), (None, "x")])
def test_a_reshard_reads_little_more_than_it_needs(tmp_path, bytes_read, saved, loaded):
    array = np.arange(1001 * 2048, dtype="f4").reshape(1001, 2048)
    save(tmp_path, {"w": array}, 2, {"w": dc.ShardingSpec(dc.Mesh({"x": 2}), saved)})
    box = dc.ShardingSpec(dc.Mesh({"x": 2}), loaded).slices(array.shape, 1)
    with store.open_checkpoint(tmp_path) as reader:
        assert_same(reader.read("w", box), array[box])
    assert sum(bytes_read) < 1.25 * array[box].nbytes
    assert len(bytes_read) < 40


def test_small_tensors_share_reads(tmp_path, bytes_read):
    arrays = {f"t{n:04}": np.full(16, n) for n in range(1000)}
    save(tmp_path, arrays, 2)
    with store.open_checkpoint(tmp_path) as reader:
        assert [reader.read(key)[0] for key in arrays] == list(range(1000))
    assert sum(bytes_read) < 2 * sum(file.stat().st_size for file in data_files(tmp_path))


def test_no_whole_slice_is_copied(tmp_path):
    array, out = np.ones((2048, 2048), "f4").T, np.zeros((2048, 2000), "f4")
    tracemalloc.start()
    try:
        store.write(ALONE, tmp_path, describe({"w": array}, ALONE))
        with store.open_checkpoint(tmp_path) as reader:
            reader.read("w", (slice(None), slice(48, None)), out=out)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert out.all()
    assert peak < array.nbytes / 4


def test_a_manifest_may_be_reformatted(tmp_path):
    save(tmp_path, {"w": np.arange(3)}, values={"é": 1e-7})
    file = tmp_path / "manifest.json"
    file.write_text(json.dumps(json.loads(file.read_text()), indent=2, ensure_ascii=False), "utf-8")
    assert_holds(file, {"w": np.arange(3)})


def test_bad_paths_are_explained(tmp_path):
    with pytest.raises(CheckpointError, match=r"no checkpoint at .*nowhere"):
        store.open_checkpoint(tmp_path / "nowhere")
    for path in ["ftp://host/run", "", None, b"x"]:
        with pytest.raises(ArgumentError):
            store.open_checkpoint(path)


def cycle():
    value = []
    value.append(value)
    return value


@pytest.mark.parametrize(
    ("arrays", "rest", "message"),
    [
        ({"w": np.zeros(2, "c16")}, {}, "cannot hold 'w', of dtype complex128"),
        ({}, {"per_rank": {"r": np.array(["a"])}}, "cannot hold 'r'"),
        ({}, {"values": {"v": [object()]}}, "cannot hold 'v': it holds a object"),
        ({}, {"values": {"v": cycle()}}, "nested more than 32"),
        ({}, {"values": {"v": 1 << 70_000}}, "more than 65536 bits"),
        ({}, {"values": {"v": "x" * (65 << 20)}}, "limit is 64 MiB"),
        ({}, {"values": {3: 1}}, "key 3 is not a string"),
        ({"\ud800": np.zeros(1)}, {}, "not a string of Unicode"),
    ],
)
def test_what_cannot_be_stored_is_refused_before_writing(tmp_path, arrays, rest, message):
    with pytest.raises(ArgumentError, match=message):
        store.write(ALONE, tmp_path / "c", describe(arrays, ALONE, **rest))
    assert not (tmp_path / "c").exists()


def test_a_slice_of_whole_blocks_is_read_without_its_neighbours(tmp_path, bytes_read):
    rng, mesh = np.random.default_rng(0), dc.Mesh({"x": 1})
    arrays = {"a": rng.random(5), "b": rng.random((1024, 2048), np.float32), "c": rng.random(7, np.float32)}
    save(tmp_path, arrays, 1, dict.fromkeys(arrays, dc.ShardingSpec(mesh, ())))
    assert_holds(tmp_path, arrays)
    (file,) = data_files(tmp_path)
    assert len(safetensors.deserialize(file.read_bytes())) == 11
    with store.open_checkpoint(tmp_path) as reader:
        reader.read("a")
        bytes_read.clear()
        half = reader.read("b", (slice(None), slice(1024)))
        assert sum(bytes_read) == half.nbytes
