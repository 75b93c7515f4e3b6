import attrs
import numpy as np
import pytest
from schedules import algorithms_for, execute, lowered, scattered, schedule_for, squarest

from distcore.allreduce import verifier
from distcore.allreduce.algorithms import CopyToDevice
from distcore.allreduce.schedule import Collective, Round, Schedule
from distcore.allreduce.verifier import verify
from distcore.errors import ArgumentError


def add(source, destination, chunk=0):
    return Round([source], [destination], [chunk], add=True)


def copy(source, destination, chunk=0):
    return Round([source], [destination], [chunk], add=False)


def replaced(schedule, number, *steps):
    return attrs.evolve(schedule, steps=schedule.steps[:number] + steps + schedule.steps[number + 1 :])


def only(step, kept):
    """Return a list of the round with only some of its transfers, which is empty if none is left."""
    columns = {name: getattr(step, name)[kept] for name in ("sources", "destinations", "starts")}
    return [attrs.evolve(step, **columns)] if columns["starts"].size else []


@pytest.mark.parametrize("size", [2, 3, 8, 13, 70])
def test_a_transfer_dropped_or_an_addition_doubled_is_rejected(size):
    rng, topology = np.random.default_rng(size), squarest(size)
    for algorithm in algorithms_for(topology):
        schedule = schedule_for(algorithm, topology)
        for number in rng.integers(len(schedule.steps), size=4):
            step = schedule.steps[number]
            if isinstance(step, Collective):
                with pytest.raises(ArgumentError, match="not an all-reduce"):
                    verify(replaced(schedule, number))
                continue
            chosen = np.arange(len(step.sources)) == rng.integers(len(step.sources))
            with pytest.raises(ArgumentError, match="not an all-reduce"):
                verify(replaced(schedule, number, *only(step, ~chosen)))
            twice = np.append(np.arange(len(chosen)), np.flatnonzero(chosen))
            with pytest.raises(ArgumentError, match="more than once"):
                verify(replaced(schedule, number, *only(step, twice)))
            if step.add:
                with pytest.raises(ArgumentError, match=f"a second time in step {number + 1}"):
                    verify(replaced(schedule, number, step, *only(step, chosen)))


def test_the_verdict_on_a_mutant_is_that_of_running_it():
    rng, verdicts = np.random.default_rng(1), []
    for topology in (squarest(4), scattered(5), scattered(6)):
        for algorithm in algorithms_for(topology) * 6:
            schedule = lowered(schedule_for(algorithm, topology))
            a, b = rng.integers(len(schedule.steps), size=2)
            step = schedule.steps[a]
            changes = [
                [attrs.evolve(step, add=not step.add)],
                [attrs.evolve(step, sources=step.destinations, destinations=step.sources)],
                [step, schedule.steps[b]],
            ]
            mutant = replaced(schedule, a, *changes[rng.integers(3)])
            # Each device's input is a unit vector, so a result counts the contributions.
            units = np.eye(topology.size, dtype=int)[:, None].repeat(mutant.chunks, axis=1)
            right = (execute(mutant, units) == 1).all()
            try:
                verify(mutant)
            except ArgumentError as error:
                verdicts.append(str(error))
            else:
                verdicts.append("passed")
            # The verifier is the stricter: it also minds a bad sum that is later overwritten, and rounding.
            assert (verdicts[-1] == "passed") == right or (right and "ends without" not in verdicts[-1])
    assert 10 < verdicts.count("passed") < len(verdicts) / 2


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        (
            [],
            "chunk 0 of device 0 ends without the contribution of device 1: .* only the input of device 0",
        ),
        (
            [add(1, 0), copy(0, 1), add(2, 0), copy(0, 2)],
            "chunk 0 of device 1 ends without the contribution of device 2: .* device 0 formed in step 0",
        ),
        (
            [add(2, 1), add(2, 0), add(1, 0)],
            "chunk 0 of device 0 gets the contribution of device 2 a second time in step 2, from device 1",
        ),
        (
            [add(2, 1), Collective("all_reduce", [[0, 1, 2]])],
            "contribution of device 2 a second time in step 1",
        ),
        (
            [add(2, 1), Round([0, 1], [1, 0], [0, 0], add=True), copy(0, 2)],
            "chunk 0 of device 1 may differ in its last bits from device 0's",
        ),
    ],
)
def test_an_error_names_the_step_the_device_the_chunk_and_the_contribution(steps, message):
    with pytest.raises(ArgumentError, match=message):
        verify(Schedule(3, 1, steps))


def test_what_a_reduce_scatter_leaves_behind_cannot_be_used():
    scatter = Collective("reduce_scatter", [[1, 0]], width=2)
    verify(Schedule(2, 2, [scatter, copy(1, 0, 0), copy(0, 1, 1)]))
    for steps in ([], [copy(0, 1, 0)], [add(1, 0, 0)], [Collective("all_gather", [[0, 1]], width=2)]):
        with pytest.raises(ArgumentError, match=r"chunk 0 of device 0 .* reduce-scatter left nothing"):
            verify(Schedule(2, 2, [scatter, *steps]))


def test_contributions_are_followed_across_blocks(monkeypatch):
    monkeypatch.setattr(verifier, "_WORDS_AT_ONCE", 1)
    schedule = CopyToDevice().schedule(squarest(150))
    verify(schedule)
    with pytest.raises(ArgumentError, match="without the contribution of device 141"):
        verify(replaced(schedule, 140))


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (add(0, 4), "device 4 receives, but they run from 0 to 3"),
        (add(-1, 0), "device -1 sends"),
        (add(1, 1), "device 1 sends to itself"),
        (add(0, 1, 2), "chunk 2, but they run from 0 to 1"),
        (add(0, 1, -1), "chunk -1"),
        (Round([0], [1], [1], width=2, add=True), "chunk 2"),
        (Round([0], [1], [0], width=0, add=True), "width is 0"),
        (Round([0, 0], [1, 2], [0, 1], add=False), "device 0 sends more than once"),
        (Round([1, 2], [0, 0], [0, 1], add=True), "device 0 receives more than once"),
        (Round([0, 1], [2], [0], add=True), "equally long"),
        (Round([], [], [], add=True), "not empty"),
        (Collective("all_reduce", [[0, 1], [1, 2]]), "device 1 takes part more than once"),
        (Collective("all_reduce", [[0, 9]]), "device 9 takes part"),
        (Collective("all_reduce", [[0, 1], []]), "needs members"),
        (Collective("all_reduce", [[0, 1]], [0, 1]), "1 groups and 2 starts"),
        (Collective("broadcast", [[0, 1]], [2]), "chunk 2"),
        (Collective("all_gather", [[0, 1, 2]], width=2), "3 members for 2 chunks"),
        (Collective("reduce", [[0, 1]]), "its kind is 'reduce'"),
        ((0, 1, 0), "it is a tuple"),
    ],
)
def test_a_malformed_step_is_named(step, message):
    with pytest.raises(ArgumentError, match=f"Step 1 .*{message}"):
        verify(Schedule(4, 2, [add(0, 1), step]))


@pytest.mark.parametrize(("devices", "chunks"), [(0, 1), (2, 0), (1 << 16, 1 << 16)])
def test_a_size_out_of_range_is_refused(devices, chunks):
    with pytest.raises(ArgumentError, match=f"{devices} devices and {chunks} chunks"):
        verify(Schedule(devices, chunks, []))
