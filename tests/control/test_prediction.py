import random

import pytest

from distcore.control.checks.prediction import Predictor


def misses(predictor, digests):
    count = 0
    for digest in digests:
        count += predictor.expected != digest
        predictor.record(digest)
    return count


@pytest.mark.parametrize("seed", range(30))
def test_any_repeated_step_is_soon_predicted_whole(seed):
    rng = random.Random(seed)
    calls = [rng.getrandbits(64) for _ in range(4)]
    step = [call for _ in range(rng.randint(1, 12)) for call in [rng.choice(calls)] * rng.randint(1, 50)]
    predictor = Predictor()
    misses(predictor, [*rng.choices(calls, k=20), *4 * step])
    assert misses(predictor, 3 * step) == 0


def test_a_step_with_new_shapes_misses_a_few_calls_whatever_its_depth():
    rng, predictor = random.Random(0), Predictor()
    loss = rng.getrandbits(64)
    for _ in range(10):
        layer = rng.getrandbits(64)
        assert misses(predictor, [*200 * [layer], loss, *200 * [layer]]) <= 6


def test_a_long_run_keeps_its_place():
    predictor, step = Predictor(), [1 << 60, *40 * [2 << 60], 3 << 60, *7 * [2 << 60]]
    misses(predictor, 4 * step)
    assert misses(predictor, 3000 * step) == 0
