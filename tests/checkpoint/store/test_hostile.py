"""Manifests, headers and indexes that are damaged or forged."""

import copy
import json
import struct

import numpy as np
import pytest
import safetensors
import safetensors.numpy
from store_ranks import assert_same, save, seal

import distcore as dc
from distcore.checkpoint import store
from distcore.errors import CheckpointError

pytestmark = pytest.mark.timeout(120)

ARRAYS = {"b": np.arange(3), "e": np.zeros((0, 2)), "w": np.arange(20, dtype="f4").reshape(5, 4)}
ODD = [
    *(None, True, 0, 1, 2, -1, 2**31, 2**56, 2**63, 10**400, 0.5, 1.0),
    *("", "w", "float64", "F32", "../x", "/x", "\0", "\x1b[2J", "\ud800", "x" * 10_000, "0" * 16),
    *([], [0], [1, 1], [[1, 2**40]], [[]], [2**40] * 2, [1] * 100, [0, 2**62, 2**62]),
    *({}, {"$int": "z"}, {"$tuple": 1}, {"$dict": [[[], 1]]}, {"$dict": [1]}, {"$bytes": "é"}, {"$x": 1}),
]


@pytest.fixture
def document(tmp_path):
    specs = {"w": dc.ShardingSpec(dc.Mesh({"x": 2}), ("x",))}
    save(tmp_path, ARRAYS, 2, specs, aliases={"t": "w"}, values={"step": (7,)}, per_rank={"r": 1})
    return json.loads((tmp_path / "manifest.json").read_text())


def read_all(path):
    with store.open_checkpoint(path) as reader:
        for key in reader.per_rank:
            reader.read_rank(key, reader.world_size - 1)
        reader.verify()
        return {key: reader.read(key) for key in reader.tensors}


def refusal(path, name):
    """Return why a path is refused. The message must name the file, and be short and harmless."""
    with pytest.raises(CheckpointError) as caught:
        read_all(path)
    return checked(caught.value, name)


def checked(error, name):
    message = str(error)
    assert name in message
    assert message.isprintable()
    assert len(message) < 2000
    return message


def places(node):
    for name, child in node.items() if isinstance(node, dict) else enumerate(node):
        yield node, name
        if isinstance(child, dict | list):
            yield from places(child)


def mutated(rng, document):
    document = copy.deepcopy(document)
    for _ in range(rng.integers(1, 3)):
        found = list(places(document))
        (node, name), (other, other_name) = (found[n] for n in rng.integers(len(found), size=2))
        choice = rng.integers(6)
        if choice == 0:
            del node[name]
        elif choice == 1 and isinstance(node, list):
            node.append(copy.deepcopy(node[name]))
        else:
            node[name] = copy.deepcopy(other[other_name] if choice == 2 else ODD[rng.integers(len(ODD))])
    return document


@pytest.mark.parametrize(
    ("place", "value", "message"),
    [
        (("version",), 2, "format version 2, and this distcore reads up to version 1"),
        (("format",), "other", "its format is 'other'"),
        (("files", 0, "name"), "../outside.safetensors", "path '../outside.safetensors' is outside"),
        (("files", 0, "name"), "/outside.safetensors", "path '/outside.safetensors' is outside"),
        (("id",), "../../../../../x", "not 16 hexadecimal digits"),
        (("files", 1), ..., "slices are missing"),
        (("tensors", 2, "slices", 0), [[3, 2]], "tensor 'w', slices overlap"),
        (("tensors", 2, "slices", 0), [[3, 1]], "tensor 'w', slices are missing"),
        (("tensors", 2, "slices", 0), [[1, 5]], "tensor 'w', slices are missing"),
        (("tensors", 2, "slices", 0), [[5, 1]], "tensor 'w', slices overlap"),
        (("tensors", 2, "slices", 0), [[2, 1], [3, 1]], "lacks the float32 slice 'w[0:2,0:4]'"),
        (("tensors", 2, "slices", 0), [[0, 2**50], [5, 1]], "the length of a slice is 0"),
        (("tensors", 2, "shape"), [2**40, 2**40], "the shape of 'w'"),
        (("tensors", 1, "shape"), [0, 2**62], "the shape of 'e'"),
        (("tensors", 2, "dtype"), "object", "the dtype is 'object'"),
        (("tensors", 2, "dtype"), "int32", "lacks the int32 slice"),
        (("tensors", 0, "key"), "w", "'w' is used twice"),
        (("aliases", "t"), "t", "'t' is an alias of 't'"),
        (("world_size",), 2**40, "'world_size' is 1099511627776"),
        (("values", "step"), {"$pickle": "x"}, "not a plain value"),
    ],
)
def test_a_forged_manifest_is_refused_by_name(tmp_path, document, place, value, message):
    node = document
    for name in place[:-1]:
        node = node[name]
    if value is ...:
        del node[place[-1]]
    else:
        node[place[-1]] = value
    (tmp_path / "manifest.json").write_text(seal(document))
    assert message in refusal(tmp_path, "manifest.json")


def test_absurd_sizes_take_no_memory(tmp_path, document):
    document["tensors"][0].update(shape=[2**50], slices=[[[2**50, 1]]])
    (tmp_path / "manifest.json").write_text(seal(document))
    assert "its files hold only" in refusal(tmp_path, "manifest.json")
    for file in document["files"]:
        file["size"] = 2**55
    (tmp_path / "manifest.json").write_text(seal(document))
    assert "is truncated" in refusal(tmp_path, ".safetensors")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (lambda: "", "not valid JSON"),
        (lambda: "[]", "not an object"),
        (lambda: "[" * 5_000_000, "nested more than 128"),
        (lambda: '{"a\\\\":"\\"]]]]",' + '"a":{' * 100_000, "nested more than 128"),
        (lambda: '{"version":1,"version":2}', "'version' appears twice"),
        (lambda: '{"a":NaN}', "NaN is not a number"),
        (lambda: '{"a":' + "9" * 1_000_000 + "}", "not valid JSON"),
        (lambda: " " * (65 << 20), "larger than the limit of 64 MiB"),
    ],
)
def test_bad_json_is_refused(tmp_path, document, text, message):
    (tmp_path / "manifest.json").write_text(text())
    assert message in refusal(tmp_path, "manifest.json")


def test_many_claimed_slices_take_no_time(tmp_path, document):
    cells = 100_000
    like = {"dtype": "uint8", "shape": [cells], "slices": [[[1, cells]]], "writers": len(document["writers"])}
    document["writers"].append([0] * cells)
    document["tensors"] += [document["tensors"][0] | like | {"key": f"t{n}"} for n in range(20_000)]
    document["files"][0]["size"] = 2**50
    (tmp_path / "manifest.json").write_text(seal(document))
    assert "is truncated" in refusal(tmp_path, ".safetensors")
    document["writers"].append([0] * (2**20 + 1))
    (tmp_path / "manifest.json").write_text(seal(document))
    assert "the number of slices" in refusal(tmp_path, "manifest.json")


def test_an_altered_value_is_noticed(tmp_path, document):
    document["values"]["step"] = 8
    (tmp_path / "manifest.json").write_text(json.dumps(document))
    assert "altered" in refusal(tmp_path, "manifest.json")


def test_verify_compares_each_tensor_with_the_manifest(tmp_path, document):
    document["tensors"][2]["checksum"] = "0" * 16
    (tmp_path / "manifest.json").write_text(seal(document))
    with store.open_checkpoint(tmp_path) as reader:
        assert ["'w' does not match its checksum" in problem for problem in reader.verify()] == [True]


def test_any_damage_to_the_text_is_refused(tmp_path, document):
    rng, text = np.random.default_rng(0), (tmp_path / "manifest.json").read_bytes().strip()
    for position in range(len(text)):
        flipped = text[:position] + bytes([text[position] ^ 1 << rng.integers(8)]) + text[position + 1 :]
        (tmp_path / "manifest.json").write_bytes(flipped if rng.random() < 0.8 else text[:position])
        refusal(tmp_path, "manifest.json")


@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.full) for n in range(1, 20))])
def test_any_forgery_is_refused_or_gives_the_saved_values(tmp_path, document, seed):
    rng, refused = np.random.default_rng(seed), 0
    for _ in range(1500):
        (tmp_path / "manifest.json").write_text(seal(mutated(rng, document)))
        try:
            arrays = read_all(tmp_path)
        except CheckpointError as error:
            refused += bool(checked(error, str(tmp_path)))
        else:
            for key in arrays.keys() & {"b", "w"}:
                assert_same(arrays[key], ARRAYS[key])
    assert refused > 1000


@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.full) for n in range(1, 20))])
def test_a_header_is_accepted_only_if_the_library_accepts_it(tmp_path, seed):
    rng, file, refused = np.random.default_rng(seed), tmp_path / "m.safetensors", 0
    original = safetensors.numpy.save(ARRAYS, {"format": "pt"})
    (length,) = struct.unpack_from("<Q", original)
    for _ in range(1500):
        text = json.dumps(mutated(rng, json.loads(original[8 : 8 + length]))).encode()
        claimed = len(text) if rng.random() < 0.9 else int(rng.choice([0, len(text) + 1, 2**26, 2**63 - 1]))
        file.write_bytes(struct.pack("<Q", claimed) + text + original[8 + length :])
        try:
            arrays = read_all(file)
        except CheckpointError as error:
            refused += bool(checked(error, str(file)))
        else:
            expected = dict(safetensors.deserialize(file.read_bytes()))
            assert {key: arrays[key].tobytes() for key in expected} == {
                k: e["data"] for k, e in expected.items()
            }
    assert refused > 1000


@pytest.mark.parametrize(
    ("homes", "message"),
    [
        ({"w": "../m.safetensors"}, "is outside the index's directory"),
        ({"w": "/m.safetensors"}, "is outside the index's directory"),
        ({"w": "m\0.safetensors"}, "not a safetensors file"),
        ({"w": 3}, "not a safetensors file"),
        ([], "'weight_map' is []"),
        ({"w": "gone.safetensors"}, "gone.safetensors is missing"),
        ({"x": "m.safetensors"}, "it lacks 'x'"),
        ({"w": "pointer.safetensors"}, "git lfs pull"),
    ],
)
def test_a_bad_index_is_refused(tmp_path, homes, message):
    folder = tmp_path / "model"
    folder.mkdir()
    for place in (tmp_path, folder):
        safetensors.numpy.save_file(ARRAYS, place / "m.safetensors")
    (folder / "pointer.safetensors").write_text("version 1 of a pointer\noid sha256:0\n")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    assert message in refusal(folder, str(folder))
