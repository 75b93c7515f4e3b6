import random

from distcore_tensorflow.transport.pairs import as_swaps, in_rounds


def permutations():
    rng = random.Random(0)
    for _ in range(300):
        size = rng.randint(1, 12)
        yield size, rng.sample(list(enumerate(rng.sample(range(size), size))), rng.randint(0, size))


def test_transfers_that_hold_both_ends_take_at_most_three_rounds():
    for size, pairs in permutations():
        ordered, free_at = in_rounds(pairs), [0] * size
        for source, target in ordered:
            free_at[source] = free_at[target] = max(free_at[source], free_at[target]) + 1
        assert sorted(ordered) == sorted(pairs)
        assert max(free_at) <= 3


def test_disjoint_swaps_take_each_value_to_its_target():
    for size, pairs in permutations():
        values = list(range(size))
        for swaps in as_swaps(pairs):
            assert len({member for swap in swaps for member in swap}) == 2 * len(swaps)
            for a, b in swaps:
                values[a], values[b] = values[b], values[a]
        assert all(values[target] == source for source, target in pairs)
