import random
import types

import attrs
import numpy as np
import pytest

import distcore as dc
from distcore.allreduce import AllReduceAlgorithm
from distcore.allreduce.algorithms import CopyToDevice, HierarchicalCopy, Ring, Shuffle, TwoLevel
from distcore.allreduce.by_size import BySize
from distcore.allreduce.params import Selection, algorithm_from_params
from distcore.allreduce.spec import BUILT_IN, MAX_LENGTH, SizeRange, find_algorithm, format_spec, parse_spec
from distcore.allreduce.transports import Native
from distcore.comm.topology import Topology
from distcore.errors import ArgumentError


@pytest.mark.parametrize(
    ("spec", "algorithm"),
    [
        ("nccl#7", Native()),
        ("collective#2", Native()),
        ("psgpu#4", Shuffle(4)),
        ("nccl/xring#2", TwoLevel("nccl/xring", 2)),
        ("gcp_v100", HierarchicalCopy("gcp_v100")),
        (
            "pscpu:2k:pscpu#2:64k:xring",
            BySize([Shuffle(on_cpu=True), Shuffle(2, on_cpu=True), Ring()], [2048, 65536]),
        ),
    ],
)
def test_a_spec_names_a_value(spec, algorithm):
    assert find_algorithm(spec) == algorithm
    assert hash(find_algorithm(spec)) == hash(algorithm)
    assert find_algorithm(spec) is find_algorithm(spec)
    assert find_algorithm(algorithm) is algorithm


@pytest.mark.parametrize(
    ("spec", "carets", "cause"),
    [
        ("", "^", "a name is missing"),
        ("ring", "^^^^", "Did you mean 'xring'"),
        ("nccl:1k:Xring#2", "        ^^^^^", "unknown algorithm 'Xring'"),
        ("nccl ", "^^^^^", "unknown algorithm 'nccl '"),
        ("nccl:1k:", "        ^", "a name is missing"),
        ("nccl:1k", "       ^", "must follow the last limit"),
        ("nccl:xring", "     ^^^^^", "a limit must be a whole number"),
        ("nccl:1kB:xring", "     ^^^", "a limit must be a whole number"),
        ("nccl:\u0663:xring", "     ^^^^^^", "a limit must be a whole number"),
        ("nccl:1k:copy:1024:xring", "             ^^^^", "1024 follows 1024"),
        ("xring#", "      ^", "number of shards"),
        ("xring#00", "      ^^", "number of shards"),
        ("xring#2#3", "      ^^^", "number of shards"),
        ("xring#2\n", "      ^^^", "number of shards"),
        ("\x1b[2J", "^^^^^^^", "unknown algorithm"),
    ],
)
def test_a_malformed_spec_points_at_the_place_and_lists_the_names(spec, carets, cause):
    with pytest.raises(ArgumentError, match=cause) as raised:
        find_algorithm(spec)
    _, shown, pointer, advice = lines = str(raised.value).split("\n")
    assert all(line.isprintable() for line in lines)
    assert (shown, pointer) == (f"    {ascii(spec)[1:-1]}", f"    {carets}")
    assert ", ".join(BUILT_IN) in advice


@pytest.mark.parametrize(
    ("algorithm", "message"),
    [("x" * (MAX_LENGTH + 1), "at most 1000"), ("collective#3", "1 or 2"), (["xring"], "Give a spec string")],
    ids=["long", "collective", "list"],
)
def test_other_bad_algorithms(algorithm, message):
    with pytest.raises(ArgumentError, match=message):
        find_algorithm(algorithm)


def test_written_specs_read_back():
    rng = random.Random(0)
    for _ in range(300):
        limits = sorted({rng.randrange(40) << rng.randrange(45) for _ in range(rng.randrange(5))})
        ranges = [
            SizeRange(rng.choice(list(BUILT_IN)), rng.randint(1, 3), limit) for limit in [*limits, None]
        ]
        assert parse_spec(format_spec(ranges)) == ranges
    assert format_spec(parse_spec("copy#1:2048:xring#2:1024K:nccl")) == "copy:2k:xring#2:1M:nccl"


@attrs.frozen
class Scaling(AllReduceAlgorithm):
    """Shows in its results that it ran, and through which method."""

    factor: int

    def all_reduce(self, peers, tensors, op, *, overwrite=False):
        return [tensor * self.factor + overwrite for tensor in tensors]

    def all_reduce_packed(self, peers, tensors, op, *, overwrite=False):
        return [-tensor for tensor in self.all_reduce(peers, tensors, op, overwrite=overwrite)]


def test_each_tensor_takes_the_first_range_that_fits_and_keeps_its_place():
    ranges = BySize([Scaling(10), Scaling(20), Scaling(30)], [4, 6])
    tensors = [np.ones(shape) for shape in (7, (2, 2), 5, (), (3, 2), 100)]
    with dc.init("numpy") as rt:
        peers, factors = types.SimpleNamespace(ops=rt.backend.ops), [30, 10, 20, 10, 20, 30]
    results = ranges.all_reduce(peers, tensors, "sum")
    assert [(each.shape, each.max()) for each in results] == [
        (tensor.shape, factor) for tensor, factor in zip(tensors, factors, strict=True)
    ]
    packed = ranges.all_reduce_packed(peers, tensors, "sum", overwrite=True)
    assert [each.max() for each in packed] == [-factor - 1 for factor in factors]
    assert ranges.range_of(None) == 2


def test_ranges_answer_for_all_their_algorithms():
    topology = Topology.regular(1, 2)
    with pytest.raises(ArgumentError, match="3 shards"):
        find_algorithm("copy:1T:xring#3").check(topology)
    assert find_algorithm("copy:1T:native").needs_engine(topology)
    assert not find_algorithm("auto:1T:xring").needs_engine(topology)
    for limits in ([], [-1], [1, 2]):
        with pytest.raises(ArgumentError, match="rising limits"):
            BySize([Ring(), Native()], limits)


@pytest.mark.parametrize(
    ("params", "selection"),
    [
        ({"all_reduce_spec": None, "num_gpus": 2}, Selection(CopyToDevice([0, 1]), 0, 10)),
        ({"local_parameter_device": "CPU"}, Selection(CopyToDevice(on_cpu=True))),
        ({"hierarchical_copy": True, "agg_small_grads_max_bytes": 64}, Selection(HierarchicalCopy("dgx1"))),
        (
            {"all_reduce_spec": "nccl", "agg_small_grads_max_bytes": 64, "agg_small_grads_max_group": 3},
            Selection(Native(), 64, 3),
        ),
        (
            {"all_reduce_spec": "nccl:1k:xring#2", "gpu_indices": "1, 0"},
            Selection(BySize([Native(), Ring(2, [1, 0])], [1024])),
        ),
        ({"all_reduce_spec": "xring", "gpu_indices": [1, 0]}, Selection(Ring(1, [1, 0]))),
    ],
)
def test_parameters_select_an_algorithm(params, selection):
    assert algorithm_from_params(**params) == selection


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"allreduce_spec": "xring"}, "Did you mean 'all_reduce_spec'"),
        ({"num_gpus": 0}, "num_gpus is 0"),
        ({"num_gpus": "2"}, "type int"),
        ({"hierarchical_copy": "false"}, "type bool"),
        ({"hierarchical_copy": True, "network_topology": "torus"}, "dgx1, gcp_v100"),
        ({"local_parameter_device": "tpu"}, "gpu, cpu"),
        ({"all_reduce_spec": "xring", "gpu_indices": "0;1"}, "separated by commas"),
        ({"all_reduce_spec": "xring", "gpu_indices": "0,0"}, "from 0 to 1 once"),
    ],
)
def test_bad_parameters_are_refused(params, message):
    with pytest.raises(ArgumentError, match=message):
        algorithm_from_params(**params)
