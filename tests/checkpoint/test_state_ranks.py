"""State that differs between ranks, when their number changes. Each rank is a thread."""

import numpy as np
import pytest
from store_ranks import on_ranks

import distcore as dc
from distcore.checkpoint import api


@pytest.fixture
def run(monkeypatch):
    """Call a function of the API as each rank of a job whose ranks share one runtime."""
    with dc.init("numpy") as rt:
        framework = api.enter(rt)[1]

        class Rank:
            backend = rt.backend

            def __init__(self, team):
                self.team = team

        monkeypatch.setattr(api, "enter", lambda rank, _: (rank.team, framework))
        yield lambda count, work: on_ranks(count, lambda team: work(Rank(team), team.rank))


@pytest.mark.parametrize(
    ("saved", "fresh", "resumed"),
    [
        ([1, 2, 3], [7, 8, 9], [1, 2, 3]),
        ([1, 2, 3], [7, 8], [1, 2]),
        ([1, 2], [7, 8, 9], [1, 2, 9]),
        ([1, 1], [7, 8, 9], [1, 1, 1]),
        ([1], [7, 8, 7], [1, 8, 1]),
    ],
)
def test_random_state_on_another_number_of_ranks(run, tmp_path, saved, fresh, resumed):
    seeded = np.random.default_rng
    assert not any(run(len(saved), lambda rt, rank: api.save(rt, tmp_path, seeded(saved[rank]))))
    draws = run(len(fresh), lambda rt, rank: api.load(rt, tmp_path, seeded(fresh[rank])).random())
    assert draws == [seeded(seed).random() for seed in resumed]


def test_other_state_that_differed_needs_a_choice(run, tmp_path):
    assert not any(run(3, lambda rt, rank: api.save(rt, tmp_path, {"seen": np.arange(rank), "n": rank})))
    for error in run(2, lambda rt, rank: api.load(rt, tmp_path, {"seen": None, "n": 0})):
        assert isinstance(error, dc.CheckpointError)
        assert "'seen' differed between the 3 ranks" in str(error)
    loaded = run(2, lambda rt, rank: api.load(rt, tmp_path, {"seen": None, "n": 0}, from_rank=2))
    np.testing.assert_equal(loaded, [{"seen": [0, 1], "n": 2}] * 2)


def test_an_objects_state_may_have_another_structure_on_each_rank(run, tmp_path):
    class Queue(list):
        state_dict = list.copy
        load_state_dict = list.extend

    queues = [Queue(np.full(n + 1, n) for n in range(rank)) for rank in range(3)]
    assert not any(run(3, lambda rt, rank: api.save(rt, tmp_path, {"queue": queues[rank]})))
    np.testing.assert_equal(
        run(3, lambda rt, rank: api.load(rt, tmp_path, {"queue": Queue()})["queue"]), queues
    )
