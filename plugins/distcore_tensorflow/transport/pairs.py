"""A permutation's (source, destination) pairs, for engines that cannot send and receive at once."""

from collections.abc import Sequence

Pair = tuple[int, int]


def in_rounds(pairs: Sequence[Pair]) -> list[Pair]:
    """Order transfers so that those with no member in common run at the same time."""
    busy: set[Pair] = set()
    placed = []
    for pair in sorted(pairs):
        # A member sends once and receives once, so a pair has at most two neighbours.
        turn = next(turn for turn in range(3) if not any((turn, member) in busy for member in pair))
        busy.update((turn, member) for member in pair)
        placed.append((turn, pair))
    return [pair for _, pair in sorted(placed)]


def as_swaps(pairs: Sequence[Pair]) -> list[list[Pair]]:
    """Return at most two rounds of disjoint swaps that take each source's value to its target.

    A chain of transfers is closed into a cycle, and turning a cycle by one is reflecting it twice.
    """
    targets = dict(pairs)
    rounds: list[list[Pair]] = [[], []]
    for start in [*sorted(set(targets) - set(targets.values())), *sorted(targets)]:
        cycle = [start]
        while (member := targets.pop(cycle[-1], start)) != start:
            cycle.append(member)
        for turn, swaps in enumerate(rounds):
            mirrored = ((i, (turn - i) % len(cycle)) for i in range(len(cycle)))
            swaps += [(cycle[i], cycle[j]) for i, j in mirrored if i < j]
    return [swaps for swaps in rounds if swaps]
