"""What the placement tests of every backend have in common."""

from importlib import metadata
from types import SimpleNamespace
from unittest import mock

import numpy as np

import distcore as dc
from distcore.cluster import JobSpec, VarPlacer
from distcore.hooks import hookimpl

DEVICES = [f"/job:localhost/replica:0/task:0/device:CPU:{index}" for index in range(4)]
CLUSTER = dc.Cluster(ps=JobSpec(cpus_per_replica=4), worker=JobSpec(cpus_per_replica=4, devices_per_split=2))
"""One process with four devices. Variables may go to all of them, and a model's copy takes two."""

SIZES = {"a": 100, "b": 10, "c": 60, "d": 20, "e": 5, "f": 30, "g": 1}
LEAST_LOADED = {"a": 0, "b": 1, "c": 2, "d": 3, "e": 1, "f": 1, "g": 3}
WITH_A_ON_THE_LAST = {"a": 3, "b": 0, "c": 1, "d": 2, "e": 3, "f": 3, "g": 0}
"""If "a" is put on device 3 beforehand, where it adds no load."""
BY_LETTER = {name: ord(name) % 4 for name in SIZES}

INPUTS = np.random.default_rng(0).normal(size=(8, 4)).astype(np.float32)


class ByLetter(VarPlacer):
    def assign_variable(self, name, nbytes):
        return self.devices[ord(name[0]) % len(self.devices)]


class Plugin:
    @staticmethod
    @hookimpl
    def distcore_placers():
        return {"by_letter": ByLetter}


def plugin_installed():
    return mock.patch.object(metadata, "entry_points", return_value=[SimpleNamespace(name="x", load=Plugin)])


def check_placers(backend, make, index_of):
    """`make` turns an array into a variable, and `index_of` asks the framework for a variable's device."""

    def model():
        return {name: make(np.arange(size, dtype=np.float32)) for name, size in SIZES.items()}

    def check(rt, placed, expected):
        assert {name: index_of(variable) for name, variable in placed.items()} == expected
        assert rt.locate(placed) == {name: DEVICES[index] for name, index in expected.items()}
        for name, size in SIZES.items():
            np.testing.assert_array_equal(rt.gather(placed[name]), np.arange(size))

    with dc.init(backend, cluster=CLUSTER) as rt:
        placed = rt.place(model())
        check(rt, placed, LEAST_LOADED)
        with plugin_installed():
            check(rt, rt.place(model(), strategy="by_letter"), BY_LETTER)
            check(rt, rt.place(placed, strategy="by_letter"), LEAST_LOADED)
    with dc.init(backend, cluster=CLUSTER) as rt:
        partly = model()
        partly["a"] = rt.place(partly["a"], DEVICES[3])
        check(rt, rt.place(partly), WITH_A_ON_THE_LAST)
