"""A run that is resumed from any of its checkpoints sees the batches of an uninterrupted one, or raises."""

import collections
import itertools
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import distcore as dc
from distcore.checkpoint import Manager, load, save
from distcore.runtime.training.epochs import note_gradient

LENGTH, SHORT, EPOCHS = 3, 2, 4


class Reshuffled:
    def __init__(self):
        self.rng = np.random.default_rng(0)

    def __iter__(self):
        return iter(self.rng.permutation(4 * LENGTH).reshape(LENGTH, 4))


def numbered():
    return list(np.arange(24).reshape(6, 4))


SOURCES = {"global": Reshuffled, "per process": lambda: lambda infeed: Reshuffled()}


@pytest.fixture
def rt():
    with dc.init("numpy") as rt:
        yield rt


class Run:
    """Trains on nothing, and saves either after each step or after each inner loop."""

    def __init__(self, rt, source, folder=None, saves=None):
        self.feed, self.seen, self.paths = rt.shard_batches((SOURCES | {"long": numbered})[source]()), [], []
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
    for _ in run.feed.epochs(EPOCHS):
        for batch in run.feed:
            run.train(batch)
        run.save("after")


def a_look_at_the_data_first(run):
    if not run.step:
        next(iter(run.feed))
    epochs_of_the_feed(run)


def epochs_from_the_step(run):
    for _ in range(run.step // LENGTH, EPOCHS):
        print("epoch", run.feed.epoch)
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
    for _ in run.feed.epochs(EPOCHS):
        for batch in run.feed.take(SHORT):
            run.train(batch)
        run.save("after")


def short_by_end_pass(run):
    for _ in run.feed.epochs(EPOCHS):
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
    (steps_only, "inside", [], None),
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
            with pytest.raises(dc.CheckpointError, match="continue_pass"), Manager(rt, tmp_path):
                loop(run)
            if remedy is None:
                continue
            load(rt, path, (run := Run(rt, source)).state)
            remedy(run)
        loop(run)
        assert run.seen == whole.seen[step:], step


def test_a_lost_epoch_is_reported_when_the_runtime_closes(tmp_path):
    with dc.init("numpy") as rt:
        epochs_from_the_step(whole := Run(rt, "global", tmp_path, "inside"))
    with pytest.raises(dc.CheckpointError, match="one epoch early"), dc.init("numpy") as rt:  # noqa: PT012
        load(rt, whole.paths[LENGTH - 1], (run := Run(rt, "global")).state)
        epochs_from_the_step(run)
    assert run.seen == whole.seen[LENGTH:-LENGTH]


class Managed(Run):
    """Saves every step through a manager, and counts what the loop does after a pass."""

    def __init__(self, rt, source, folder, restores=None):
        super().__init__(rt, source)
        self.manager = Manager(rt, folder, every=1, save_on_sigterm=False)
        if restores:
            shutil.copytree(restores, folder / restores.name)
        self.manager.restore(self.state)

    def save(self, place):
        if place == "inside":
            self.manager.maybe_save(self.step, self.state)


def ahead(batches, lead):
    waiting = collections.deque(itertools.islice(batches := iter(batches), lead))
    while waiting:
        waiting.extend(itertools.islice(batches, 1))
        yield waiting.popleft()


def endless(feed):
    while True:
        yield from feed


def prefetching_in_each_pass(run, lead=1):
    for _ in run.feed.epochs(EPOCHS):
        for batch in ahead(run.feed, lead):
            run.train(batch)
        run.state["epoch"] += 1


def prefetching_across_passes(run, lead=1):
    for batch in itertools.islice(ahead(endless(run.feed), lead), 10 - run.step):
        run.train(batch)


def prefetching_two(run):
    prefetching_across_passes(run, 2)


def accumulating(run, lead=0):
    batches = ahead(endless(run.feed), lead) if lead else endless(run.feed)
    while run.step < 7:
        run.train([np.asarray(next(batches)), np.asarray(next(batches))])


def accumulating_and_prefetching(run):
    accumulating(run, 1)


def saving_before_the_step(run):
    for _ in run.feed.epochs(EPOCHS):
        for batch in run.feed:
            run.save("inside")
            run.seen.append(np.asarray(batch).tolist())
            run.state["step"] += 1
        run.state["epoch"] += 1


def dropping_bad_batches(run):
    for _ in run.feed.epochs(EPOCHS):
        for batch in run.feed:
            if not run.step or np.asarray(batch)[0] % 3:
                run.train(batch)


@pytest.mark.parametrize(
    ("loop", "source", "refused"),
    [
        # After one step, a second batch may have been trained on or fetched ahead.
        (prefetching_in_each_pass, "global", [1]),
        (prefetching_across_passes, "global", [1]),
        (prefetching_two, "per process", [1]),
        (accumulating, "global", [1]),
        (accumulating_and_prefetching, "global", [1]),
        (saving_before_the_step, "per process", []),
        (dropping_bad_batches, "global", []),
        (a_look_at_the_data_first, "global", []),
        (steps_only, "global", []),
    ],
)
def test_a_manager_resumes_after_the_last_batch_that_was_trained_on(rt, tmp_path, source, loop, refused):
    loop(whole := Managed(rt, source, tmp_path / "whole"))
    steps = whole.manager.steps()
    assert len(steps) >= 7
    for step in steps:
        run = Managed(rt, source, tmp_path / str(step), whole.manager.path(step))
        if step in refused:
            with pytest.raises(dc.CheckpointError, match="more batches than its steps explain"):
                loop(run)
            continue
        with run.manager:
            loop(run)
        assert (run.seen, run.state["epoch"]) == (whole.seen[step:], whole.state["epoch"]), step
        if step + 1 in steps and loop is not dropping_bad_batches:
            loop(again := Managed(rt, source, tmp_path / f"{step} again", run.manager.path(step + 1)))
            assert again.seen == whole.seen[step + 1 :], step


class Differentiating(Run):
    """Saves without a manager, and reports backward passes as a backend that has them does."""

    def train(self, batch, passes=1):
        for _ in range(passes):
            note_gradient()
        super().train(batch)


def prefetching_and_saving_after_a_pass(run):
    for _ in run.feed.epochs(EPOCHS):
        for batch in ahead(run.feed, 1):
            run.train(batch)
        run.state["epoch"] += 1
        run.save("after")


def validating(run):
    held_out = run.state.setdefault("held out", run._rt.shard_batches(numbered()))
    for batch in itertools.islice(ahead(endless(run.feed), 1), 10 - run.step):
        note_gradient()
        if run.step % 2:
            list(held_out)
        run.train(batch, 0)


def two_passes_for_a_batch(run, lead=0):
    for batch in itertools.islice(
        ahead(endless(run.feed), lead) if lead else endless(run.feed), 8 - run.step
    ):
        run.train(batch, 2)


def two_passes_and_prefetching(run):
    two_passes_for_a_batch(run, 1)


def prefetching_with_one_more_backward_pass(run):
    for batch in itertools.islice(ahead(endless(run.feed), 1), 5 - run.step):
        run.train(batch, 1 + (run.step == 2))


def accumulating_unevenly(run):
    batches = endless(run.feed)
    while run.step < 7:
        taken = [(np.asarray(next(batches)), note_gradient())[0] for _ in range(3 - run.step % 3)]
        run.train(taken, 0)


def joining_unevenly(run):
    batches = ahead(endless(run.feed), 1)
    while run.step < 7:
        run.train([np.asarray(next(batches)) for _ in range(1 + 2 * (run.step % 2))])


def fetching_after_the_step(run):
    batch = next(batches := endless(run.feed))
    while run.step < 7:
        note_gradient()
        done, batch = batch, next(batches)
        run.train(done, 0)


def fetching_whole_passes(run):
    for _ in run.feed.epochs(2):
        for batch in list(run.feed):
            run.train(batch)


def a_pass_for_statistics_first(run):
    if not run.step:
        list(run.feed)
    epochs_of_the_feed(run)


@pytest.mark.parametrize(
    ("loop", "saves", "refused", "is_mended"),
    [
        (epochs_of_the_feed, "inside", [], False),
        (a_look_at_the_data_first, "inside", [], False),
        (a_pass_for_statistics_first, "inside", [], False),
        (dropping_bad_batches, "inside", [], False),
        (two_passes_for_a_batch, "inside", [], False),
        (accumulating_unevenly, "inside", [], False),
        (prefetching_and_saving_after_a_pass, "after", [], False),
        (prefetching_in_each_pass, "inside", [1, 3, 6, 9, 12], False),
        (prefetching_across_passes, "inside", [1], False),
        (prefetching_two, "inside", [1], False),
        (validating, "inside", [1], False),
        (accumulating, "inside", [1], False),
        (accumulating_and_prefetching, "inside", [1], False),
        (fetching_after_the_step, "inside", range(1, 8), True),
        (two_passes_and_prefetching, "inside", range(1, 9), False),
        (prefetching_with_one_more_backward_pass, "inside", [1, 3, 4, 5], False),
        (joining_unevenly, "inside", range(1, 8), False),
        (fetching_whole_passes, "inside", [1, 2, 4, 5], False),
    ],
)
def test_backward_passes_show_what_was_trained_on(rt, tmp_path, loop, saves, refused, is_mended):
    source = "long" if loop is joining_unevenly else "global"
    loop(whole := Differentiating(rt, source, tmp_path, saves))
    assert len(whole.paths) >= 4
    for path in whole.paths:
        step = load(rt, path, (run := Differentiating(rt, source)).state, allow_extra=True)["step"]
        if step in refused:
            with pytest.raises(dc.CheckpointError, match="continue_pass"):
                next(iter(run.feed))
            if not is_mended:
                continue
            run.feed.continue_pass()
        loop(run)
        assert (run.seen, run.state["epoch"]) == (whole.seen[step:], whole.state["epoch"]), step


def in_groups(run, after_step=lambda: None, bad=None):
    for _ in run.feed.epochs(3):
        batches = iter(run.feed)
        while group := [int(batch[0]) for batch in itertools.islice(batches, 3)]:
            run.train(group, sum(number != bad for number in group))
            after_step()
        run.state["epoch"] += 1
        run.save("after")


def counting(rt, length, *options):
    run = Differentiating(rt, "global", *options)
    run.feed = run.state["input"] = rt.shard_batches(list(np.arange(length)[:, None]))
    return run


def test_a_loop_that_fetches_groups_resumes_after_a_pass(rt, tmp_path):
    in_groups(whole := counting(rt, 9, tmp_path, "after"))
    for path in whole.paths:
        step = load(rt, path, (run := counting(rt, 9)).state)["step"]
        in_groups(run)
        assert (run.seen, run.state["epoch"]) == (whole.seen[step:], 3)


def test_a_loop_that_fetches_groups_resumes_again_after_a_short_one(rt, tmp_path):
    def train(folder, start=None):
        run = counting(rt, 11)
        if start:
            shutil.copytree(start, folder / start.name)
        with Manager(rt, folder, every=1, keep=100) as manager:
            manager.restore(run.state)
            in_groups(run, lambda: manager.maybe_save(run.step, run.state))
        return run, sorted(folder.glob("step*"))

    whole, paths = train(tmp_path / "first")
    _, paths = train(tmp_path / "second", paths[1])
    assert len(paths) == 11
    for path in paths[:5]:
        step = load(rt, path, (run := counting(rt, 11)).state)["step"]
        in_groups(run)
        assert (run.seen, run.state["epoch"]) == (whole.seen[step:], 3), step


def test_a_batch_of_a_group_that_had_no_backward_pass_is_not_given_again_unasked(rt, tmp_path):
    in_groups(whole := counting(rt, 12, tmp_path, "inside"), bad=7)
    load(rt, whole.paths[2], (run := counting(rt, 12)).state)
    with pytest.raises(dc.CheckpointError, match="skip_fetched"):
        next(iter(run.feed))
    run.feed.continue_pass(skip_fetched=True)
    in_groups(run)
    assert run.seen == whole.seen[3:]


def test_batches_that_are_given_again_have_their_draws(rt, tmp_path):
    class Noisy:
        def __iter__(self):
            return (row + np.random.rand() for row in np.random.permutation(12).reshape(3, 4))

    def start(folder=None):
        np.random.seed(0)
        run = Differentiating(rt, "global", folder, folder and "inside")
        run.feed = run.state["input"] = rt.shard_batches(Noisy())
        run.state["random"] = dc.checkpoint.GlobalGenerators()
        return run

    def loop(run):
        for batch in itertools.islice(ahead(endless(run.feed), 2), 9 - run.step):
            run.train(np.asarray(batch) + np.random.rand())

    loop(whole := start(tmp_path))
    for path in whole.paths[1:]:
        step = load(rt, path, (run := start()).state)["step"]
        loop(run)
        assert run.seen == whole.seen[step:], step


def test_a_batch_that_only_seemed_fetched_ahead_is_not_trained_on_twice(rt, tmp_path):
    def loop(run):
        for batch in run.feed:
            if np.asarray(batch)[0]:
                run.train(batch)

    loop(whole := Managed(rt, "long", tmp_path / "whole"))
    with pytest.raises(dc.CheckpointError, match="skip_fetched"):
        loop(run := Managed(rt, "long", tmp_path / "first", whole.manager.path(3)))
    assert run.manager.steps() == [3]
    (run := Managed(rt, "long", tmp_path / "second", whole.manager.path(3))).feed.continue_pass(
        skip_fetched=True
    )
    loop(run)
    assert run.seen == whole.seen[-2:]


def test_a_lead_that_the_steps_do_not_show_is_refused(rt, tmp_path):
    run = Managed(rt, "long", tmp_path / "run")
    for number, batch in enumerate(ahead(run.feed, 1)):
        if number != 3:
            run.train(batch)
        if number == 1:
            save(rt, tmp_path / "plain", run.state)
    for path in tmp_path / "plain", run.manager.path(4):
        with pytest.raises(dc.CheckpointError, match="more batches than its steps explain"):
            list(load(rt, path, Run(rt, "long").state)["input"])


@pytest.mark.parametrize("tests_first", [False, True])
def test_a_finished_run_goes_on_within_its_pass(rt, tmp_path, tests_first):
    epochs_of_the_feed(whole := Run(rt, "global"))
    seen = []
    for steps in 2, 2, 6, 7, 11:
        run = Run(rt, "global")
        with Manager(rt, tmp_path, every=7) as manager:
            manager.restore(run.state)
            while run.step < steps:
                for batch in run.feed:
                    if run.step < steps:
                        run.train(batch)
                        manager.maybe_save(run.step, run.state)
                        if tests_first or run.step < steps:
                            continue
                    break
            manager.finish(steps, run.state)
        seen += run.seen
    assert seen == whole.seen[:11]


def test_a_plain_save_after_leaving_a_pass_must_be_told_that_it_goes_on(rt, tmp_path):
    epochs_of_the_feed(whole := Run(rt, "global"))
    (first := Run(rt, "global")).train(next(iter(first.feed)))
    save(rt, tmp_path / "first", first.state)
    save(rt, tmp_path / "again", load(rt, tmp_path / "first", Run(rt, "global").state))
    load(rt, tmp_path / "again", (run := Run(rt, "global")).state)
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
    epochs = [[int(batch[0]) for batch in feed.take(3)] for _ in feed.epochs(3)]
    assert epochs == [[4, 5], [6, 7, 8]]
    assert len(list(batches)) == 2


def test_a_cycle_over_a_feed_cannot_resume(rt, tmp_path):
    first, second = Run(rt, "global"), Run(rt, "global")
    list(itertools.islice(itertools.cycle(first.feed), LENGTH + 1))
    save(rt, tmp_path, first.state)
    load(rt, tmp_path, second.state)
    with pytest.raises(dc.CheckpointError, match=r"itertools\.cycle"):
        next(itertools.cycle(second.feed))
