"""The core's resharding, on more layouts than the frameworks have time for, and what it sends."""

import math
import types

import numpy as np
import pytest

import distcore as dc
from distcore.testing import Case
from distcore.testing.fixtures import random_array, random_mesh, random_spec
from distcore_numpy.collectives import ThreadEngine
from distcore_numpy.sharding import NumpySharding


def like_jax(self, spec, shape):
    return not any(spec.padding(shape))


def like_tensorflow(self, spec, shape):
    return like_jax(self, spec, shape) and not any(isinstance(entry, tuple) for entry in spec.dims)


@pytest.fixture
def sent(monkeypatch):
    """Records the name of each collective that a device runs, and how many elements it gets back."""
    calls = []
    for name in ("all_reduce", "broadcast", "all_gather", "all_to_all", "permute"):

        def recording(self, *args, name=name, original=getattr(ThreadEngine, name), **options):  # noqa: B008
            result = original(self, *args, **options)
            calls.append(types.SimpleNamespace(name=name, size=result.size))
            return result

        monkeypatch.setattr(ThreadEngine, name, recording)
    return calls


@pytest.mark.parametrize("holds", [NumpySharding.holds, like_jax, like_tensorflow])
@pytest.mark.parametrize("devices", [2, 3, 4, 6, 8])
def test_any_layout_to_any_other(devices, holds, monkeypatch, sent):
    monkeypatch.setattr(NumpySharding, "holds", holds)
    with dc.init("numpy", devices_per_process=devices) as rt:
        case = Case(rt, f"{devices} {holds.__name__}")
        for draw in range(60):
            array, mesh = random_array(case), random_mesh(case, shuffled=draw % 2 == 1)
            other = random_mesh(case, shuffled=True) if draw % 5 == 0 else mesh
            source, target = random_spec(case, mesh, array.ndim), random_spec(case, other, array.ndim)
            sent.clear()
            moved = rt.reshard(rt.shard(array, source), target)
            case.placed(moved, array, target, f"{array.shape} from {source}")
            case.expect(isinstance(moved, dc.Tiled) != holds(None, target, array.shape))
            if math.prod(array.shape) and not any(source.padding(array.shape) + target.padding(array.shape)):
                largest = max(math.prod(spec.shard_shape(array.shape)) for spec in (source, target))
                case.expect(all(call.size <= largest for call in sent), f"{source} to {target} sent {sent}")
            case.placed(rt.reshard(moved, source), array, source, "back")
            case.equal(rt.untile(moved), array)
    assert case.failures == []


@pytest.mark.parametrize(
    ("shape", "source", "target", "collectives"),
    [
        ((8, 8), ["a"], [None, "a"], ["all_to_all"]),
        ((7, 5), [("a", "b")], [None, ("a", "b")], ["all_to_all"]),
        ((8, 8), ["a", "b"], [("a", "b")], ["all_to_all"]),
        ((7, 5), ["a", "b"], ["a"], ["all_gather"]),
        ((7, 5), [], ["a", "b"], []),
        ((8, 8), ["a"], [("a", "b")], []),
        ((8, 8), [("a", "b")], [("b", "a")], ["permute"]),
    ],
)
def test_the_right_collective_is_used(shape, source, target, collectives, sent):
    with dc.init("numpy", devices_per_process=8) as rt:
        mesh, array = rt.mesh(a=4, b=2), np.arange(math.prod(shape)).reshape(shape)
        moved = rt.reshard(rt.shard(array, dc.ShardingSpec(mesh, source)), dc.ShardingSpec(mesh, target))
        np.testing.assert_array_equal(rt.gather(moved), array)
    assert [call.name for call in sent] == collectives * 8
    assert all(call.size < array.size for call in sent)


def test_the_reference_notices_copies_that_differ_and_a_skipped_collective():
    with dc.init("numpy", devices_per_process=2) as rt:
        mesh = rt.mesh(x=2)
        rows, whole = dc.ShardingSpec(mesh, ["x"]), dc.ShardingSpec(mesh, [])
        with pytest.raises(dc.ShardingError, match="Devices 0 and 1 returned different values"):
            rt.manual(lambda x: x, rows, whole)(np.arange(2))
        with pytest.raises(dc.CommunicationError, match="Device 0 ended without joining"):
            rt.manual(lambda x: rt.all_reduce(x) if x[0] else x, rows, rows)(np.arange(2))
