"""A run that is resumed from any of its checkpoints sees the batches of an uninterrupted one, or raises."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import distcore as dc
from distcore.checkpoint import load, save

LENGTH, SHORT, EPOCHS = 3, 2, 4


class Reshuffled:
    def __init__(self):
        self.rng = np.random.default_rng(0)

    def __iter__(self):
        return iter(self.rng.permutation(4 * LENGTH).reshape(LENGTH, 4))


SOURCES = {"global": Reshuffled, "per process": lambda: lambda infeed: Reshuffled()}


@pytest.fixture(scope="module")
def rt():
    with dc.init("numpy") as rt:
        yield rt


class Run:
    """Trains on nothing, and saves either after each step or after each inner loop."""

    def __init__(self, rt, source, folder=None, saves=None):
        self.feed, self.seen, self.paths = rt.shard_batches(SOURCES[source]()), [], []
        self.state = {"input": self.feed, "step": 0, "epoch": 0}
        self._rt, self._folder, self._saves = rt, folder, saves

    @property
    def step(self):
        return self.state["step"]

    def train(self, batch):
        self.seen.append(np.asarray(batch).tolist())
        self.state["step"] += 1
        self.save("inside")

    def save(self, place):
        if place == self._saves:
            self.paths.append(self._folder / str(len(self.paths)))
            save(self._rt, self.paths[-1], self.state)


def epochs_of_the_feed(run):
    for _ in range(run.feed.epoch, EPOCHS):
        for batch in run.feed:
            run.train(batch)
        run.save("after")


def a_look_at_the_data_first(run):
    if not run.step:
        next(iter(run.feed))
    epochs_of_the_feed(run)


def epochs_from_the_step(run):
    for _ in range(run.step // LENGTH, EPOCHS):
        for batch in run.feed:
            run.train(batch)
        run.save("after")


def a_saved_epoch(run):
    while run.state["epoch"] < EPOCHS:
        for batch in run.feed:
            run.train(batch)
        run.state["epoch"] += 1
        run.save("after")


def steps_only(run):
    while run.step < 8:
        for batch in run.feed:
            run.train(batch)
            if run.step == 8:
                break
        run.save("after")


def short_by_take(run):
    for _ in range(run.feed.epoch, EPOCHS):
        for batch in run.feed.take(SHORT):
            run.train(batch)
        run.save("after")


def short_by_end_pass(run):
    for _ in range(run.feed.epoch, EPOCHS):
        for batch in itertools.islice(run.feed, SHORT):
            run.train(batch)
        run.feed.end_pass()
        run.save("after")


def short_by_islice(run):
    for _ in range(run.step // SHORT, EPOCHS):
        for batch in itertools.islice(run.feed, SHORT):
            run.train(batch)
        run.save("after")


def short_by_a_test_at_the_top(run):
    for _ in range(run.step // SHORT, EPOCHS):
        for batch, _ in zip(run.feed, range(SHORT), strict=False):
            run.train(batch)
        run.save("after")


def end(run):
    run.feed.end_pass()


def go_on(run):
    run.feed.continue_pass()


CASES = [
    # The loop, where it saves, the steps whose checkpoints are refused, and the call that resumes from those.
    (epochs_of_the_feed, "inside", [], None),
    (epochs_of_the_feed, "after", [], None),
    (a_look_at_the_data_first, "inside", [], None),
    (a_look_at_the_data_first, "after", [], None),
    (epochs_from_the_step, "inside", [3, 6, 9], end),
    (epochs_from_the_step, "after", [], None),
    (a_saved_epoch, "inside", [3, 6, 9, 12], go_on),
    (a_saved_epoch, "after", [], None),
    (steps_only, "inside", [3, 6], go_on),
    (steps_only, "after", [], None),
    (short_by_take, "inside", [], None),
    (short_by_take, "after", [], None),
    (short_by_end_pass, "inside", range(1, 9), None),
    (short_by_end_pass, "after", [], None),
    (short_by_islice, "inside", range(1, 8), None),
    (short_by_islice, "after", [2, 4, 6], end),
    (short_by_a_test_at_the_top, "inside", range(1, 8), None),
    (short_by_a_test_at_the_top, "after", [2, 4, 6], end),
]


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize(("loop", "saves", "refused", "remedy"), CASES)
def test_a_loop_resumes_exactly_or_raises(rt, tmp_path, source, loop, saves, refused, remedy):
    loop(whole := Run(rt, source, tmp_path, saves))
    assert len(whole.paths) >= 3
    for path in whole.paths:
        step = load(rt, path, (run := Run(rt, source)).state)["step"]
        if step in refused:
            with pytest.raises(dc.CheckpointError, match=r"continue_pass.*end_pass"):
                loop(run)
            if remedy is None:
                continue
            load(rt, path, (run := Run(rt, source)).state)
            remedy(run)
        loop(run)
        assert run.seen == whole.seen[step:], step


@pytest.mark.parametrize("source", SOURCES)
def test_a_job_that_stops_within_a_pass_must_say_that_it_goes_on(rt, tmp_path, source):
    epochs_of_the_feed(whole := Run(rt, source))
    first = Run(rt, source)
    with dc.checkpoint.Manager(rt, tmp_path) as manager:
        first.train(next(iter(first.feed)))
        manager.finish(1, first.state)
    save(rt, tmp_path / "again", load(rt, tmp_path, Run(rt, source).state))
    load(rt, tmp_path / "again", (run := Run(rt, source)).state)
    with pytest.raises(dc.CheckpointError, match="had left a pass"):
        next(iter(run.feed))
    run.feed.continue_pass()
    epochs_of_the_feed(run)
    assert run.seen == whole.seen[1:]


def test_batches_that_another_thread_has_read_ahead_are_not_skipped(rt, tmp_path):
    batches = iter((run := Run(rt, "global")).feed)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(next, batches).result()
    save(rt, tmp_path, run.state)
    with pytest.raises(dc.CheckpointError, match="another thread"):
        list(load(rt, tmp_path, Run(rt, "global").state)["input"])


def test_take_cuts_a_stream_into_epochs(rt, tmp_path):
    def numbers():
        return rt.shard_batches(np.array([number]) for number in range(9))

    list((feed := numbers()).take(3))
    next(batches := feed.take(3))
    save(rt, tmp_path, feed)
    feed = load(rt, tmp_path, numbers())
    epochs = [[int(batch[0]) for batch in feed.take(3)] for _ in range(feed.epoch, 3)]
    assert epochs == [[4, 5], [6, 7, 8]]
    assert len(list(batches)) == 2


def test_a_cycle_over_a_feed_cannot_resume(rt, tmp_path):
    first, second = Run(rt, "global"), Run(rt, "global")
    list(itertools.islice(itertools.cycle(first.feed), LENGTH + 1))
    save(rt, tmp_path, first.state)
    load(rt, tmp_path, second.state)
    with pytest.raises(dc.CheckpointError, match=r"itertools\.cycle"):
        next(itertools.cycle(second.feed))
