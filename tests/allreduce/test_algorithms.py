import numpy as np
import pytest
from schedules import algorithms_for, execute, lowered, scattered, schedule_for, squarest

from distcore.allreduce.algorithms import (
    CopyToDevice,
    HalvingDoubling,
    HierarchicalCopy,
    Ring,
    Shuffle,
    TwoLevel,
)
from distcore.allreduce.schedule import Collective
from distcore.allreduce.spec import BUILT_IN, find_algorithm
from distcore.allreduce.verifier import verify
from distcore.comm.topology import Topology
from distcore.errors import ArgumentError

INTERLEAVED = Topology([0, 1, 0, 1, 0], range(5))


def prove(algorithm, topology, turn=0):
    schedule = schedule_for(algorithm, topology, turn)
    assert schedule.devices == topology.size
    verify(schedule)
    if any(isinstance(step, Collective) for step in schedule.steps):
        verify(lowered(schedule))


def transfers(algorithm, topology, turn=0):
    return [sorted(step.transfers()) for step in algorithm.schedule(topology, turn).steps]


@pytest.mark.parametrize("size", range(1, 65))
def test_every_algorithm_is_proved(size):
    for turn, topology in ((0, squarest(size)), (size * 2 // 3, scattered(size))):
        for algorithm in algorithms_for(topology):
            prove(algorithm, topology, turn)


@pytest.mark.parametrize("spec", [*sorted(set(BUILT_IN) - {"gcp_v100"}), "psgpu#1024", "nccl/xring#2"])
def test_every_algorithm_is_proved_for_1024_devices(spec):
    prove(find_algorithm(spec), Topology.regular(128, 8))


@pytest.mark.full
def test_every_option_is_proved_for_about_1024_scattered_devices():
    for topology in (scattered(1024), scattered(1000)):
        for algorithm in algorithms_for(topology):
            prove(algorithm, topology, 777)


@pytest.mark.parametrize(
    "topology",
    [Topology.regular(1, 8, 8), Topology.regular(1, 6, 2), Topology.regular(5, 1), INTERLEAVED, scattered(7)],
    ids=["one process", "one host", "one device each", "interleaved", "scattered"],
)
def test_every_turn_gives_the_sum_of_numpy_with_the_same_bits_everywhere(topology):
    rng = np.random.default_rng(0)
    for algorithm in algorithms_for(topology):
        for turn in range(topology.size + 1):
            prove(algorithm, topology, turn)
            schedule = schedule_for(algorithm, topology, turn)
            inputs = rng.random((topology.size, schedule.chunks))
            results = execute(schedule, inputs)
            np.testing.assert_allclose(results[0], inputs.sum(axis=0), rtol=1e-14)
            assert (results == results[0]).all()


def test_schedules_repeat_after_their_turns():
    topology = Topology.regular(2, 4)
    for algorithm in (CopyToDevice([5, 1, 2]), Shuffle(3), HierarchicalCopy(), HierarchicalCopy("gcp_v100")):
        turns = algorithm.turns(topology)
        seen = [str(transfers(algorithm, topology, turn)) for turn in range(2 * turns)]
        assert len(set(seen)) == turns
        assert seen[:turns] == seen[turns:]


def test_copy_sums_each_tensor_on_the_next_reducer():
    four = Topology.regular(1, 4)
    inward, outward = [[(3, 2, 0)], [(0, 2, 0)], [(1, 2, 0)]], [[(2, 3, 0)], [(2, 0, 0)], [(2, 1, 0)]]
    assert transfers(CopyToDevice([1, 2]), four, 3) == transfers(CopyToDevice(), four, 6) == inward + outward
    steps = CopyToDevice(on_cpu=True).schedule(four, 3).steps
    assert {(step.on_cpu, *(step.destinations if step.add else step.sources)) for step in steps} == {
        (True, 0)
    }


def test_a_ring_moves_the_documented_segments():
    rings, size, expected = [[2, 0, 3, 1], [3, 1, 2, 0]], 4, []
    for lag in (2, 1):
        for t in range(size - 1):
            expected += [
                sorted((ring[r - 1], ring[r], (r - lag - t) % size * 2 + j) for r in range(size))
                for j, ring in enumerate(rings)
            ]
    assert transfers(Ring(2, [2, 0, 3, 1]), Topology.regular(1, 4)) == expected


def test_a_ring_leaves_each_host_once_however_its_devices_are_numbered():
    for step in transfers(Ring(2, [1, 0]), INTERLEAVED):
        assert sum(INTERLEAVED.hosts[a] != INTERLEAVED.hosts[b] for a, b, _ in step) == 2


def test_the_lower_partner_sums_the_first_half():
    steps = transfers(HalvingDoubling(), Topology.regular(1, 4))
    assert steps[0] == [(0, 1, 2), (1, 0, 0), (2, 3, 2), (3, 2, 0)]
    assert steps[1] == [(0, 2, 1), (1, 3, 3), (2, 0, 0), (3, 1, 2)]
    assert steps[2:] == [sorted((b, a, chunk) for a, b, chunk in step) for step in steps[1::-1]]


def test_halving_keeps_its_largest_messages_within_hosts():
    first = transfers(HalvingDoubling(), Topology([0, 1] * 4, range(8)))[0]
    assert all(a % 2 == b % 2 for a, b, _ in first)


def test_shuffles_gather_by_index_then_worker_or_on_the_cpu_of_each_process():
    def gatherers(algorithm, turn):
        steps = algorithm.schedule(Topology.regular(2, 4, 2), turn).steps
        assert {step.on_cpu for step in steps} == {algorithm.on_cpu}
        return steps[0].destinations.tolist()

    assert [gatherers(Shuffle(), turn) for turn in range(4)] == [[0], [4], [1], [5]]
    assert [gatherers(Shuffle(2, on_cpu=True), turn) for turn in range(2)] == [[0, 4], [2, 6]]
    assert gatherers(Shuffle(7, on_cpu=True), 0) == [0, 2, 4, 6]


def test_a_hierarchical_copy_crosses_between_hosts_only_through_main_devices():
    inward = [[(3, 1, 0), (4, 2, 0)], [(0, 2, 0)], [(1, 2, 0)]]
    assert transfers(HierarchicalCopy(), INTERLEAVED, 1)[:3] == [
        [(1, 3, 0), (4, 2, 0)],
        inward[1],
        [(3, 2, 0)],
    ]
    assert transfers(HierarchicalCopy([[2, 4, 0], [1, 3]]), Topology.regular(1, 5))[:3] == inward


@pytest.mark.parametrize("combination", ["nccl/xring", "nccl/rechd", "nccl/pscpu"])
def test_two_levels_leave_out_a_level_that_has_nothing_to_do(combination):
    algorithm = TwoLevel(combination)
    first, *between, last = algorithm.schedule(INTERLEAVED).steps
    assert (first.kind, last.kind) == ("all_reduce", "broadcast")
    assert first.groups == last.groups == ((0, 2, 4), (1, 3))
    assert {device for step in between for device in step.sources} == {0, 1}
    assert algorithm.schedule(Topology.regular(1, 3)).steps == (Collective("all_reduce", [range(3)]),)
    assert not any(isinstance(step, Collective) for step in algorithm.schedule(Topology.regular(3, 1)).steps)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Ring(0), "shards is 0"),
        (lambda: Shuffle("2"), "shards is '2'"),
        (lambda: Ring(1, [0, 2]), "from 0 to 1 once"),
        (lambda: CopyToDevice([]), "not a list of devices"),
        (lambda: CopyToDevice([-1]), "not a list of devices"),
        (lambda: CopyToDevice("/gpu:0"), "not a list of devices"),
        (lambda: HierarchicalCopy("dgx"), "Did you mean 'dgx1'"),
        (lambda: HierarchicalCopy(2), "exactly one"),
        (lambda: HierarchicalCopy([[0, 1], [1, 2]]), "exactly one"),
        (lambda: TwoLevel("pscpu/xring"), "Unknown combination"),
    ],
)
def test_a_bad_field_is_refused_at_once(make, message):
    with pytest.raises(ArgumentError, match=message):
        make()


@pytest.mark.parametrize(
    ("algorithm", "message"),
    [
        *(
            (find_algorithm(f"{name}#5"), "5 shards but 4 devices")
            for name in ("xring", "psgpu", "pscpu", "nccl/xring", "nccl/pscpu", "pscpu/pscpu")
        ),
        (Ring(1, [2, 1, 0]), "no worker has more than 2"),
        (CopyToDevice([0, 4]), "Device 4 is a reducer"),
        (HierarchicalCopy("gcp_v100"), "has 8 devices"),
        (HierarchicalCopy([[0], [1, 2]]), "hold 3 devices"),
        (TwoLevel("nccl/rechd", groups=[range(5)]), "hold 5 devices"),
    ],
)
def test_what_does_not_fit_the_devices_is_refused_unless_there_is_only_one(algorithm, message):
    with pytest.raises(ArgumentError, match=message):
        algorithm.check(Topology.regular(2, 2))
    assert algorithm.schedule(Topology.regular(1, 1)).steps == ()


def test_a_schedule_too_long_to_hold_is_refused():
    with pytest.raises(ArgumentError, match="Use fewer shards"):
        Ring(100).schedule(Topology.regular(128, 8))
