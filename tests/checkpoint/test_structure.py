"""Keys keep their types and containers their kinds, whatever the target has in their place."""

import collections
import dataclasses
import random
from typing import NamedTuple

import numpy as np
import pytest
from stateful import Stateful

import distcore as dc
from distcore.checkpoint import load, save, store
from distcore.checkpoint.state import structure

KEYS = [0, 1, -3, 2**70, True, "0", "1", "", "a", "a.b", "b", ".", "0.1", "@dict", "$int", "é "]


class Pair(NamedTuple):
    left: object
    right: object


@pytest.fixture(scope="module")
def rt():
    with dc.init("numpy") as rt:
        yield rt


def draw(rng, depth=0):
    if depth > 3 or rng.random() < 0.2 * depth:
        number = rng.randrange(100)
        return rng.choice([None, number, str(number), np.full(2, number), np.array(0.5), np.int8(number)])
    children = [draw(rng, depth + 1) for _ in range(rng.randrange(4))]
    pairs = list(zip(rng.sample(KEYS, len(children)), children, strict=True))
    kinds = [children, tuple(children), dict(pairs), dict(pairs), collections.OrderedDict(pairs)]
    kinds += [collections.defaultdict(list, pairs), Pair(*[*children, None, None][:2])]
    return rng.choice(kinds)


def blank(value):
    """Return the same containers with other values."""
    if isinstance(value, dict):
        result = value.copy()
        result.update({key: blank(child) for key, child in value.items()})
        return result
    if isinstance(value, list | tuple):
        return getattr(value, "_make", type(value))(map(blank, value))
    return (
        value * 0 if isinstance(value, np.generic) else np.zeros_like(value) if hasattr(value, "T") else None
    )


@pytest.mark.parametrize("seed", range(4))
def test_random_nests_come_back_as_they_were(rt, tmp_path, seed):
    rng, refused = random.Random(seed), 0
    for _ in range(25):
        value = draw(rng)
        try:
            save(rt, tmp_path, {"v": value, "object": Stateful(value)})
        except dc.ArgumentError as error:
            refused += "both named" in str(error) or "not distinct" in str(error) or 100
            continue
        for like in None, {}, blank(value):
            loaded = load(rt, tmp_path, {"v": like, "object": Stateful()})
            assert repr(loaded["v"]) == repr(loaded["object"].state) == repr(value)
    assert refused < 8


def test_a_placeholder_follows_renaming_and_keeps_ties(rt, tmp_path):
    tied = np.ones(2)
    save(rt, tmp_path, {"old": {3: [tied, tied]}, "old.x": 1})
    loaded = load(rt, tmp_path, {"new": [], "x": 0}, rename={"old": "new", "old.x": "x"})
    assert list(loaded["new"]) == [3]
    assert loaded["new"][3][0] is loaded["new"][3][1]


def test_an_empty_defaultdict_is_filled_and_keeps_its_factory(rt, tmp_path):
    save(rt, tmp_path, {"seen": collections.defaultdict(lambda: 1, {5: np.ones(1)})})
    seen = load(rt, tmp_path, {"seen": collections.defaultdict(lambda: 7)})["seen"]
    assert (seen[5], seen[6]) == (1, 7)


def test_a_placeholder_is_refused_for_what_only_the_program_can_make(rt, tmp_path):
    point = dataclasses.make_dataclass("Point", ["x"])(1)
    for value, kind in (point, "Point"), (np.random.default_rng(), "Generator"):
        save(rt, tmp_path, {"v": [value]})
        with pytest.raises(dc.CheckpointError, match=rf"'v\.0' was saved as a '{kind}'"):
            load(rt, tmp_path, {"v": None})


def test_a_placeholder_is_not_guessed_where_the_first_release_left_a_number(rt, tmp_path):
    summary = {"state": 1, "framework": "numpy", "optimizers": {}, "keys": {}}
    store.write(
        store.CheckpointGroup(), tmp_path, store.Contents({}, {}, {"v.0": 1, "w.a.b": 2}, {}, summary)
    )
    with pytest.raises(dc.CheckpointError, match="'v' is a placeholder"):
        load(rt, tmp_path, {"v": None, "w": None})
    assert load(rt, tmp_path, {"v": {"0": 0}, "w": None}) == {"v": {"0": 1}, "w": {"a": {"b": 2}}}


@pytest.mark.parametrize(
    "containers",
    [
        [["list", ["0"], [0]]],
        [["list", [], []], ["list", ["0", "1"], [0, 0]]],
        [["list", [], []], *(["list", ["0"], [n]] for n in range(200))],
        [["dict", [[]], ["value"]]],
    ],
)
def test_containers_that_are_no_tree_are_refused(containers):
    with pytest.raises((TypeError, ValueError), match="container"):
        structure.parse(containers)
