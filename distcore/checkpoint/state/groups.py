"""Matching an optimizer's parameter groups with the saved ones, by their parameters."""

from collections.abc import Mapping, Sequence


def saved_groups(recorded: Mapping[str, Sequence[int]], mine: Mapping[str, set[int]]) -> dict[str, range]:
    """Return the positions of each saved group's parameters. `mine` has those of the target's groups.

    The first release did not record them. Its groups are taken to be the target's, in the saved order.
    """
    if recorded:
        return {key: range(*ends) for key, ends in recorded.items()}
    ordered = sorted(mine.values(), key=min) if all(mine.values()) else list(mine.values())
    spans = [range(min(each), max(each) + 1) if each else range(0) for each in ordered]
    return dict(zip(mine, spans, strict=True))


def origins(key: str, numbers: set[int], is_empty: bool, saved: Mapping[str, range]) -> list[str]:
    """Return the saved groups that had some parameters. One that has none stands for its namesake."""
    if is_empty:
        return [key] if key in saved and not saved[key] else []
    return [each for each, span in saved.items() if any(number in span for number in numbers)]
