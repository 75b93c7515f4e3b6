"""The model against closed forms: Thakur et al. (2005), and Patarasuk and Yuan (2009)."""

import math

import attrs
import pytest

from distcore.allreduce.cost import Hardware, Wire, estimate, schedule_of
from distcore.allreduce.schedule import Collective, Round, Schedule
from distcore.allreduce.spec import find_algorithm
from distcore.comm.topology import Topology
from distcore.errors import ArgumentError

DEVICE, NETWORK, CPU = Wire(1e-6, 100e9), Wire(7e-6, 10e9), Wire(3e-6, 4e9)
HARDWARE = Hardware(DEVICE, NETWORK, CPU)
ELEMENTS = 3 << 20
S = 4 * ELEMENTS


def seconds(spec, hosts, each, elements=ELEMENTS, hardware=HARDWARE):
    topology = Topology.regular(hosts, each)
    schedule = schedule_of(find_algorithm(spec), topology, elements, on_cpu=hardware.cpu is None)
    return pytest.approx(estimate(schedule, topology, hardware, elements), rel=1e-9)


def cost(wire, messages, size):
    return messages * wire.latency + size / wire.bandwidth


@pytest.mark.parametrize("n", [2, 8, 64])
@pytest.mark.parametrize("wire", [DEVICE, NETWORK], ids=["one host", "one device a host"])
def test_textbook_costs_on_one_kind_of_link(wire, n):
    shape, least = (1, n) if wire is DEVICE else (n, 1), 2 * S * (n - 1) / n
    assert seconds("xring", *shape) == cost(wire, 2 * (n - 1), least)
    assert seconds("xring#2", *shape) == cost(wire, 4 * (n - 1), least)
    assert seconds("rechd", *shape) == cost(wire, 2 * math.log2(n), least)
    assert seconds(f"psgpu#{n}", *shape) == cost(wire, 2 * (n - 1), least)
    assert seconds("copy", *shape) == cost(wire, 2 * (n - 1), 2 * (n - 1) * S)
    assert seconds("dgx1", *shape) == cost(wire, n, n * S)


def test_halving_pays_two_whole_messages_when_the_count_is_no_power_of_two():
    assert seconds("rechd", 13, 1) == cost(NETWORK, 2 * 3 + 2, 2 * S * 7 / 8 + 2 * S)


def test_an_engine_takes_a_ring_for_large_tensors_and_a_tree_for_small_ones():
    assert seconds("native", 4, 1) == cost(NETWORK, 2 * 3, 2 * S * 3 / 4)
    assert seconds("native", 64, 1, elements=1) == cost(NETWORK, 2 * 6, 2 * 4)
    assert seconds("native", 1, 1) == 0


def test_the_devices_of_a_host_share_its_network_card():
    assert seconds("xring", 4, 8) == cost(NETWORK, 2 * 31, 2 * S * 31 / 32)
    within = cost(DEVICE, 2 * 3, 2 * S * 7 / 8)
    assert seconds("rechd", 4, 8) == within + cost(NETWORK, 2 * 2, 8 * 2 * (S / 8) * 3 / 4)
    within = cost(DEVICE, 2 * 7, 2 * S * 7 / 8)
    assert seconds("shm/native", 4, 8) == within + cost(NETWORK, 2 * 3, 8 * 2 * (S / 8) * 3 / 4)
    assert seconds("nccl/xring", 4, 8) == within + cost(NETWORK, 2 * 3, 2 * S * 3 / 4) + cost(DEVICE, 3, S)
    assert seconds("hierarchical", 4, 8) == cost(DEVICE, 14, 14 * S) + cost(NETWORK, 6, 6 * S)


def test_a_card_is_shared_by_what_arrives_too_but_not_between_directions():
    topology = Topology.regular(3, 2)

    def one_round(sources, destinations):
        step = Round(sources, destinations, [0, 0], add=True)
        return pytest.approx(estimate(Schedule(6, 1, [step]), topology, HARDWARE, ELEMENTS))

    assert one_round([2, 4], [0, 1]) == one_round([0, 1], [2, 4]) == cost(NETWORK, 1, 2 * S)
    assert one_round([0, 2], [3, 1]) == cost(NETWORK, 1, S)


def test_the_devices_of_a_host_share_its_cpu_link_unless_they_are_cpus():
    assert seconds("pscpu", 1, 4) == cost(CPU, 6, 6 * S)
    assert seconds("pscpu#4", 1, 4) == cost(CPU, 6, 6 * S)
    assert seconds("pscpu#4", 4, 1) == cost(CPU, 6, 6 * S / 4) + 6 * NETWORK.latency
    assert seconds("pscpu#4", 1, 4, hardware=attrs.evolve(HARDWARE, cpu=None)) == cost(DEVICE, 6, 6 * S / 4)


def test_padding_travels():
    assert seconds("xring", 1, 8, elements=9) == cost(DEVICE, 14, 14 * 2 * 4)


def test_auto_and_size_ranges_stand_for_the_algorithm_that_they_choose():
    topology = Topology.regular(2, 2)
    everyone = (Collective("all_reduce", [range(4)]),)
    assert schedule_of(find_algorithm("auto"), topology).steps == everyone
    on_cpus = schedule_of(find_algorithm("auto"), topology, on_cpu=True)
    assert on_cpus.steps == find_algorithm("shm/native").schedule(topology).steps
    ranges = find_algorithm("native:1k:xring")
    assert [len(schedule_of(ranges, topology, size).steps) for size in (1024, 1025, None)] == [1, 6, 6]


@pytest.mark.parametrize("figures", [(-1, 1), (0, 0), (math.nan, 1), (math.inf, 1), (0, math.nan)])
def test_impossible_links_are_refused(figures):
    with pytest.raises(ArgumentError, match="latency"):
        Wire(*figures)


def test_a_schedule_for_other_devices_is_refused():
    with pytest.raises(ArgumentError, match="for 2 devices, but the topology has 3"):
        estimate(Schedule(2, 1, []), Topology.regular(1, 3), HARDWARE, 1)
