import random
import sys

import numpy as np
import pytest

from distcore.cluster import Cluster, JobSpec, VarPlacer
from distcore.errors import ClusterError

SERVED = Cluster(ps=JobSpec(name="ps", replicas=12), evaler=JobSpec(name="evaler", replicas=2))
PLUGIN = """
from distcore.cluster import VarPlacer
from distcore.hooks import hookimpl

class Last(VarPlacer):
    def assign_variable(self, name, nbytes):
        return self.devices[-1] if name == "table" else self.devices[0]

@hookimpl
def distcore_placers():
    return {offered}
"""


def server(task):
    return f"/job:ps/replica:0/task:{task}/device:CPU:0"


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Put a real distribution on the path, which is found through its entry point."""

    def write(offered):
        (tmp_path / "placer_plugin.py").write_text(PLUGIN.format(offered=offered))
        info = tmp_path / "placer_plugin-1.dist-info"
        info.mkdir()
        (info / "METADATA").write_text("Metadata-Version: 2.1\nName: placer-plugin\nVersion: 1\n")
        (info / "entry_points.txt").write_text("[distcore]\nplacing = placer_plugin\n")
        monkeypatch.syspath_prepend(tmp_path)

    yield write
    sys.modules.pop("placer_plugin", None)


@pytest.mark.parametrize("seed", range(10))
def test_each_variable_goes_to_the_first_of_the_least_loaded(seed):
    rng, placer, loads = random.Random(seed), SERVED.get_placer(), np.zeros(12, int)
    for _ in range(100):
        value = np.empty([rng.randint(0, 3) for _ in range(rng.randint(0, 3))], rng.choice("bhif"))
        assert placer.place_variable(value.shape, value.itemsize) == server(loads.argmin())
        loads[loads.argmin()] += value.nbytes
    assert list(placer.loads.values()) == list(loads)


def test_a_placed_variable_stays_and_adds_no_load():
    placer = SERVED.get_placer("least_loaded")
    assert placer.place_variable([9], 4, device=server(0)) == placer.place_operation(device=server(0))
    assert placer.place_variable(None, 2) == server(0)
    assert sum(placer.loads.values()) == 20 << 20
    assert SERVED.get_placer().place_variable([1], 4) == server(0)


def test_an_evaluator_keeps_everything_whatever_the_strategy():
    placer = SERVED.for_task("evaler", 1).get_placer("unheard_of")
    assert (
        placer.place_variable([3], 4)
        == placer.place_operation()
        == "/job:evaler/replica:1/task:0/device:CPU:0"
    )


@pytest.mark.parametrize(
    ("shape", "itemsize", "message"),
    [([-1], 4, "shape"), (5, 4, "shape"), ([1.5], 4, "shape"), ([1], 0, "itemsize")],
)
def test_bad_variables(shape, itemsize, message):
    with pytest.raises(ClusterError, match=f"^{message} is"):
        SERVED.get_placer().place_variable(shape, itemsize)


def test_a_task_without_devices_is_told_so():
    with pytest.raises(ClusterError, match="have no devices"):
        Cluster(worker=JobSpec(cpus_per_replica=0), ps=JobSpec(replicas=0)).get_placer()


def test_the_base_placer_leaves_variables_to_a_subclass():
    class Forgetful(VarPlacer):
        def assign_variable(self, name, nbytes):
            return None

    with pytest.raises(TypeError, match="assign_variable"):
        VarPlacer(SERVED)
    with pytest.raises(ClusterError, match="assign_variable returned None"):
        Forgetful(SERVED).place_variable([1], 4)


def test_a_plugin_adds_a_strategy(install):
    with pytest.raises(ClusterError, match="Unknown placement strategy 'last'"):
        SERVED.get_placer("last")
    install("{'last': Last}")
    placer = SERVED.get_placer("last")
    assert [placer.place_variable([1], 4, name=name) for name in ("table", "bias")] == [server(11), server(0)]
    with pytest.raises(ClusterError, match="Did you mean 'last'"):
        SERVED.get_placer("lost")


@pytest.mark.parametrize(
    ("offered", "message"),
    [
        ("1 / 0", "'placing' is broken: ZeroDivisionError"),
        ("[Last]", "must return a dict"),
        ("{'last': Last, 'least_loaded': Last}", "already provides 'least_loaded'"),
        ("{'last': lambda cluster: 'cpu'}", "must return a VarPlacer"),
    ],
)
def test_a_broken_plugin_is_named_and_the_default_still_works(install, offered, message):
    install(offered)
    with pytest.raises(ClusterError, match=message):
        SERVED.get_placer("last")
    assert SERVED.get_placer().place_variable([1], 4) == server(0)
