"""A run that is resumed after any epoch or step sees the batches of an uninterrupted one."""

import itertools

import numpy as np
import pytest

import distcore as dc

BATCHES = [np.array([number]) for number in range(5)]
SOURCES = {"global": BATCHES, "per process": lambda infeed: BATCHES}


@pytest.fixture(scope="module")
def rt():
    with dc.init("numpy") as rt:
        yield rt


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("every", [1, 1000])
@pytest.mark.parametrize("lengths", [(3, 3, 3, 3), (5, 5, 5), (2, 4, 1, 3)])
def test_short_epochs_with_one_job_each(rt, tmp_path, source, every, lengths):
    for epochs in range(1, len(lengths) + 1):
        feed = rt.shard_batches(SOURCES[source])
        with dc.checkpoint.Manager(rt, tmp_path, every=every) as manager:
            done, state = manager.restore({"input": feed, "seen": []})
            assert feed.epoch == done
            state["seen"] += [int(batch[0]) for batch in itertools.islice(feed, lengths[done])]
            manager.maybe_save(epochs, state)
            manager.finish(epochs, state)
    assert state["seen"] == [number for length in lengths for number in range(length)]


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("stop", range(1, 12))
def test_a_loop_over_the_feeds_epochs_resumes_at_any_step(rt, tmp_path, source, stop):
    def train(last):
        feed = rt.shard_batches(SOURCES[source])
        with dc.checkpoint.Manager(rt, tmp_path) as manager:
            step, state = manager.restore({"input": feed, "seen": []})
            for batch in (batch for _ in range(feed.epoch, 3) for batch in feed):
                state["seen"].append(int(batch[0]))
                manager.maybe_save(step := step + 1, state)
                if step == last:
                    break
            manager.finish(step, state)
        return state["seen"]

    assert len(train(stop)) == stop
    assert train(None) == [*range(5)] * 3
