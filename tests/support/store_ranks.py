"""Saving with the checkpoint store from several ranks, each a thread, and tampering with the result."""

import json
import threading
from concurrent import futures

import numpy as np
import xxhash

from distcore.checkpoint import store


def on_ranks(world_size, work, timeout=30.0):
    """Return what `work(team)` returns or raises on each rank."""
    barrier, posted, replies = threading.Barrier(world_size, timeout=60), [None] * world_size, []

    def run(rank):
        def reduce(value, combine):
            assert threading.get_ident() == own_thread, "an exchange from a background thread"
            posted[rank] = json.dumps(value)
            barrier.wait()
            if rank == 0:
                replies.append(json.dumps(combine(dict(enumerate(map(json.loads, posted))))))
            barrier.wait()
            return json.loads(replies[-1])

        own_thread = threading.get_ident()
        try:
            return work(store.CheckpointGroup(rank, world_size, reduce, timeout))
        except Exception as error:
            return error

    with futures.ThreadPoolExecutor(world_size) as pool:
        return list(pool.map(run, range(world_size)))


def write_in_background(team, path, contents):
    return store.write_async(team, path, contents).result(60)


def describe(arrays, team, specs=None, devices_per_process=1, **rest):
    """Describe arrays that are laid out by specs, or else replicated. Ranks yield only what they hold."""
    tensors = {}
    for key, array in arrays.items():
        spec = (specs or {}).get(key)
        if spec is None:
            slices, fetch = store.Slices.replicated(array.shape, team.world_size), array.__getitem__
        else:
            devices = [d for d in spec.mesh.device_ids if d // devices_per_process == team.rank]
            held = [spec.slices(array.shape, device) for device in devices]

            def fetch(box, array=array, held=held):
                assert box in held
                return array[box]

            slices = store.Slices.of(spec, array.shape, devices_per_process)
        tensors[key] = store.TensorToSave(array.shape, array.dtype.name, slices, fetch)
    return store.Contents(tensors, **rest)


def save(path, arrays, world_size=1, specs=None, write=store.write, **rest):
    outcomes = on_ranks(world_size, lambda team: write(team, path, describe(arrays, team, specs, **rest)))
    assert outcomes == [None] * world_size


def random_array(rng, shape, dtype="float32"):
    """Draw any bit patterns, NaNs included."""
    dtype = store.DTYPES[dtype]
    if dtype.kind == "b":
        return np.asarray(rng.integers(0, 2, shape)).astype(bool)
    return np.frombuffer(rng.bytes(int(np.prod(shape)) * dtype.itemsize), dtype).reshape(shape).copy()


def assert_same(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert actual.tobytes() == expected.tobytes()


def assert_holds(path, arrays):
    with store.open_checkpoint(path) as reader:
        assert reader.tensors.keys() == arrays.keys()
        for key, array in arrays.items():
            assert_same(reader.read(key), array)
        assert reader.verify() == []


def data_files(path):
    return sorted(path.glob("ckpt_*.safetensors"))


def flip(file, offset):
    data = bytearray(file.read_bytes())
    data[offset] ^= 1
    file.write_bytes(data)


def seal(document):
    """Return a manifest's text with the right checksum, as someone who forges one would."""
    body = {name: value for name, value in document.items() if name != "checksum"}
    digest = xxhash.xxh3_64_hexdigest(json.dumps(body, separators=(",", ":")).encode())
    return json.dumps({**body, "checksum": digest})
