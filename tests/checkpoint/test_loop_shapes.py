"""Every shape of loop, saved at every step, resumes exactly, or raises an error whose remedy does.

There are too many checkpoints to write, so these hold what a feed gives a checkpoint in memory.
"""

import collections
import contextlib
import functools
import gc
import itertools

import numpy as np
import pytest

import distcore as dc
from distcore.runtime.training.epochs import note_gradient, note_step, saving_step

LENGTHS, EPOCHS = range(4, 8), 2
REMEDIES = {
    "continue_pass()": lambda feed: feed.continue_pass(),
    "skip_fetched=True": lambda feed: feed.continue_pass(skip_fetched=True),
    "end_pass()": lambda feed: feed.end_pass(),
}


class Run:
    """Logs a digit for each batch, a space for each step, and a bar for the work after a pass."""

    def __init__(self, rt, length, is_managed, saved=None):
        self.feed = rt.shard_batches(list(np.arange(length)[:, None]))
        self.length, self.is_managed, self.saved, self.log = length, is_managed, [], ""
        if saved:
            self.log, values = saved
            for name, part in self.parts().items():
                part.put(values[name])

    def parts(self):
        children = self.feed.parts().children
        return {name: children[name] for name in ("position", "ahead")}

    def backward(self, batch):
        note_gradient()
        self.log += str(batch[0])

    def step(self):
        self.log += " "
        if self.is_managed:
            note_step(step := self.log.count(" "), step - 1)
        with saving_step(is_last=False) if self.is_managed else contextlib.nullcontext():
            self.saved.append((self.log, {name: part.get() for name, part in self.parts().items()}))

    def train(self, one_pass):
        for _ in self.feed.epochs(EPOCHS):
            one_pass(self)
            self.log += "|"
        return self.log


def plain(run):
    for batch in run.feed:
        run.backward(batch)
        run.step()


def fetching_first(run, size, steps=None):
    batches = iter(run.feed)
    for _ in itertools.islice(itertools.count(), steps):
        if not (group := list(itertools.islice(batches, size))):
            break
        for batch in group:
            run.backward(batch)
        run.step()


def counted(run, size):
    fetching_first(run, size, -(-run.length // size))


def one_by_one(run, size):
    batches = iter(run.feed)
    while [run.backward(batch) for batch in itertools.islice(batches, size)]:
        run.step()


def knowing_the_last(run, size):
    for batch in run.feed:
        run.backward(batch)
        if (batch[0] + 1) % size == 0 or batch[0] + 1 == run.length:
            run.step()


def stepping_after_the_loop(run, size):
    count = 0
    for count, batch in enumerate(run.feed, 1):
        run.backward(batch)
        if count % size == 0:
            run.step()
    if count % size:
        run.step()


def prefetching(run, size, place):
    waiting = collections.deque(itertools.islice(batches := iter(run.feed), size))
    while waiting:
        actions = [functools.partial(run.backward, waiting.popleft()), run.step]
        actions.insert(place, lambda: waiting.extend(itertools.islice(batches, 1)))
        for action in actions:
            action()


ACCUMULATING = fetching_first, one_by_one, knowing_the_last, stepping_after_the_loop
SHAPES = [
    (plain, {}),
    *((loop, {"size": size}) for loop in ACCUMULATING for size in (2, 3, 4)),
    *((counted, {"size": size}) for size in (1, 2, 3)),
    *((prefetching, {"size": size, "place": place}) for size in (1, 2) for place in range(3)),
]


@pytest.fixture
def rt():
    gc.freeze()  # A resumed feed searches the heap for a cycle over itself, which is slow.
    with dc.init("numpy") as rt:
        yield rt
    gc.unfreeze()


def resumed(start, saved, one_pass, wanted, may_raise):
    """Return the run that gives the wanted log, with a remedy if it may raise an error that names one."""
    try:
        results = [(run := start(saved)).train(one_pass)]
    except dc.CheckpointError as error:
        results = [str(error)]
        for name, remedy in REMEDIES.items():
            if may_raise and name in results[0] and results[-1] != wanted:
                remedy((run := start(saved)).feed)
                results.append(run.train(one_pass))
    assert results[-1] == wanted, f"Saved at {saved[0]!r}: {results}"
    return run


@pytest.mark.parametrize("is_managed", [True, False], ids=["manager", "save"])
@pytest.mark.parametrize(
    ("loop", "options"), SHAPES, ids=["-".join([f.__name__, *map(str, o.values())]) for f, o in SHAPES]
)
def test_a_loop_resumes_exactly_or_names_a_remedy_that_does(rt, loop, options, is_managed):
    one_pass = functools.partial(loop, **options)
    for length in LENGTHS:
        is_even = length % options.get("size", 1) == 0
        if loop is stepping_after_the_loop and not (is_even or is_managed):
            continue  # To the feed, its last save is that of a plain loop after a pass.
        wanted = (whole := Run(rt, length, is_managed)).train(one_pass)
        assert wanted.replace(" ", "") == ("0123456"[:length] + "|") * EPOCHS
        start = functools.partial(Run, rt, length, is_managed)
        may_raise = not (is_even and loop in (plain, *ACCUMULATING))
        # A run's first group may also be a lead, with several backward passes for one batch.
        may_raise_at_first = may_raise or loop is fetching_first
        for number, saved in enumerate(whole.saved):
            run = resumed(start, saved, one_pass, wanted, may_raise if number else may_raise_at_first)
            if run.saved and length < 6:  # A resumed run knows least at its first step.
                resumed(start, run.saved[0], one_pass, wanted, may_raise_at_first)


@pytest.mark.parametrize("is_managed", [True, False])
def test_a_pass_is_over_once_the_loop_trains_on_another_feed(rt, is_managed):
    run = Run(rt, 4, is_managed)
    for batch in itertools.chain(_held := iter(run.feed), rt.shard_batches([np.zeros(1)] * 3)):
        run.backward(batch)
        run.step()
    for saved in run.saved[4:]:
        assert Run(rt, 4, is_managed, saved).train(plain) == saved[0] + "0 1 2 3 |"


def test_end_pass_shows_that_a_save_follows_the_pass(rt):
    run = Run(rt, 4, is_managed=False)
    for batch in (_held := iter(run.feed)):
        run.backward(batch)
    run.feed.end_pass()
    run.step()
    assert Run(rt, 4, False, run.saved[0]).train(plain) == "0123 0 1 2 3 |"
