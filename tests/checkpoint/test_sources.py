"""Any box of a converted tensor is that box of what NumPy makes of the whole."""

import math

import numpy as np
import pytest

from distcore.checkpoint.state import sources
from distcore.checkpoint.state.sources import Joined, Narrowed

# A saved layout, a target's, and the conversion.
CASES = [
    ("out in", (6, 4), "in out", lambda x: x.T),
    ("out in", (6, 4), "in out out", lambda x: x.T.reshape(4, 2, 3)),
    ("out in", (5, 6), "in in out", lambda x: x.T.reshape(3, 2, 5)),
    ("in out out", (4, 3, 2), "out in", lambda x: x.reshape(4, 6).T),
    ("out out", (3, 2), "out", lambda x: x.ravel()),
    ("out in window0 window1", (5, 4, 2, 3), "window0 window1 in out", lambda x: x.transpose(2, 3, 1, 0)),
    ("out in window0", (6, 1, 5), "window0 out out", lambda x: x[:, 0].T.reshape(5, 3, 2)),
    ("window0 out out", (5, 3, 2), "out in window0", lambda x: x.reshape(5, 1, 6).T),
]


def check_boxes(source, wanted):
    rng = np.random.default_rng(0)
    assert source.shape == wanted.shape
    for _ in range(40):
        box = tuple(slice(*sorted(rng.choice(size + 1, 2, replace=False))) for size in wanted.shape)
        out = np.empty(wanted[box].shape)
        source.read(box, out)
        np.testing.assert_array_equal(out, wanted[box])


@pytest.mark.parametrize(("have", "shape", "want", "convert"), CASES)
def test_layouts(have, shape, want, convert):
    saved = np.arange(math.prod(shape), dtype=np.float32).reshape(shape)
    wanted = convert(saved)
    source = sources.Rearranged(sources.InMemory(saved), have.split(), wanted.shape, want.split())
    assert source.fits
    check_boxes(source, wanted)
    check_boxes(sources.Scaled(sources.Flipped(source, [0]), -0.5), -0.5 * wanted[::-1])
    stacked = Joined([source, sources.InMemory(-wanted), source], 0, source.dtype)
    check_boxes(stacked, np.concatenate([wanted, -wanted, wanted]))
    check_boxes(Narrowed(stacked, 0, len(wanted), len(wanted)), -wanted)


def test_other_heads_do_not_fit():
    saved = sources.InMemory(np.zeros((4, 2, 6), np.float32))
    assert not sources.Rearranged(saved, ("in", "out", "out"), (3, 4, 4), ("out", "out", "in")).fits
