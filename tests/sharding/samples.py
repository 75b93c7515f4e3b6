"""Seeded random meshes and specs."""

import random

from distcore.sharding import Mesh, ShardingSpec

SHAPES = [(1,), (5,), (8,), (2, 2), (2, 3), (4, 2), (1, 4), (2, 2, 2), (2, 1, 3), (3, 2, 1)]


def random_spec(seed, *, several_axes=True):
    """Return a spec of 0 to 3 entries on a mesh of some of the devices 0 to 7, in a random order."""
    rng = random.Random(seed)
    axes = dict(zip("abc", rng.choice(SHAPES), strict=False))
    mesh = Mesh(axes, rng.sample(range(8), Mesh(axes).size))
    dims = [[] for _ in range(rng.choice([0, 1, 1, 2, 2, 2, 3, 3]))]
    for axis in rng.sample(mesh.axis_names, len(axes)):
        if dims and rng.random() < 0.75:
            entry = rng.choice(dims)
            if several_axes or not entry:
                entry.append(axis)
    return ShardingSpec(mesh, dims)


def placement(spec, shape):
    """Return each device's slices."""
    return {device: spec.slices(shape, device) for device in spec.mesh.device_ids}
