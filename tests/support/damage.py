"""Random damage to other libraries' files, and random parts of their tensors."""

import contextlib

import numpy as np

import distcore as dc
from distcore.checkpoint.store import open_checkpoint


def assert_holds(path, expected):
    """Compare a checkpoint with arrays, whole and in random boxes."""
    random = np.random.default_rng(0)
    with open_checkpoint(path) as reader:
        assert sorted(reader.tensors) == sorted(expected)
        assert reader.verify() == []
        for key, array in expected.items():
            cuts = [
                [slice(*sorted(random.integers(0, n + 1, 2).tolist())) for n in array.shape] for _ in range(6)
            ]
            for box in (), *map(tuple, cuts):
                found, wanted = reader.read(key, box), np.asarray(array[box])
                assert (found.dtype, found.shape) == (wanted.dtype, wanted.shape), key
                assert found.tobytes() == wanted.tobytes(), key


def assert_survives(path, file, rounds):
    """Changing or cutting a file of a checkpoint gives values or a `CheckpointError`, and nothing else."""
    random, original = np.random.default_rng(0), file.read_bytes()
    for turn in range(rounds):
        data = bytearray(original)
        data[position := random.integers(len(data))] = random.integers(256)
        file.write_bytes(data if turn % 8 else data[:position])
        with contextlib.suppress(dc.CheckpointError), open_checkpoint(path) as reader:
            for key, info in reader.tensors.items():
                reader.read(key, tuple(slice(min(size, 64)) for size in info.shape))
    file.write_bytes(original)
