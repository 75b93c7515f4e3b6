import collections
import random

import numpy as np
import pytest

from distcore.tensors import nest
from distcore_numpy.tensors import NumpyOps

OPS = NumpyOps()
Point = collections.namedtuple("Point", "x y")


def random_nest(rng, depth):
    kind = rng.randrange(7 if depth else 2)
    children = (
        [random_nest(rng, depth - 1) for _ in range(2 if kind == 6 else rng.randrange(4))] if kind > 1 else []
    )
    keyed = dict(zip(rng.sample(["b", "a", 3, (1, 2)], len(children)), children, strict=True))
    options = [None, rng.random(), children, tuple(children), keyed, collections.OrderedDict(keyed)]
    return Point(*children) if kind == 6 else options[kind]


@pytest.mark.parametrize("seed", range(50))
def test_a_nest_is_rebuilt_as_it_was(seed):
    tree = random_nest(random.Random(seed), 4)
    leaves, rebuild = nest.flatten(OPS, tree)
    assert repr(rebuild(leaves)) == repr(tree)
    assert nest.leaf_paths(OPS, tree) == [nest.path_of(OPS, tree, leaf) for leaf in leaves]
    for leaf in leaves:
        assert nest.path_of(OPS, tree, leaf).startswith("[") or leaf is tree


@pytest.mark.parametrize("seed", range(20))
def test_join_undoes_cut_up_to_padding(seed):
    rng = np.random.default_rng(seed)
    array = rng.normal(size=rng.integers(0, 6, 3))
    dim, parts = int(rng.integers(3)), int(rng.integers(1, 5))
    padding = [(0, -size % parts * (d == dim)) for d, size in enumerate(array.shape)]
    np.testing.assert_array_equal(OPS.cut(array, dim, parts), np.split(np.pad(array, padding), parts, dim))
    np.testing.assert_array_equal(OPS.join(OPS.cut(array, dim, parts), dim), np.pad(array, padding))
