"""Finding the parameters that a rule's pattern names."""

import difflib
import fnmatch
import re
from collections import defaultdict
from collections.abc import Sequence

from distcore.parameters import Parameter, neutral_name

Place = tuple[int, int]
"""The position of a parameter in the model, and of a use among that parameter's."""


class Names:
    """Every name under which a pattern can reach a model's parameters."""

    def __init__(self, parameters: Sequence[Parameter]) -> None:
        self._layers: dict[str, list[Place]] = defaultdict(list)
        self._paths: dict[str, list[Place]] = defaultdict(list)
        for index, parameter in enumerate(parameters):
            for position, use in enumerate(parameter.uses):
                self._layers[use.layer].append((index, position))
                for path in dict.fromkeys((use.path, neutral_name(use.path))):
                    self._paths[path].append((index, position))

    def match(self, pattern: str) -> tuple[set[Place], set[Place]]:
        """Return the uses whose layer the pattern matches, and those whose path it matches."""
        layers, paths = (
            {place for name in _matching(pattern, list(table)) for place in table[name]}
            for table in (self._layers, self._paths)
        )
        return layers, paths

    def advice(self, pattern: str) -> str:
        """Return what to do about a pattern that matches nothing."""
        names = [name for name in (*self._layers, *self._paths) if name]
        if not names:
            return "The model has no parameters."
        for guess in (f"{pattern}.*", f"*.{pattern}", pattern.removeprefix("*.")):
            if found := _matching(guess, names):
                return f"Did you mean {guess!r}, which matches {found[0]!r}?"
        # A leading star stands for any beginning, so only the ends of the names are compared.
        wanted = pattern.removeprefix("*.")
        kept = -len(wanted.split(".")) if wanted != pattern else 0
        ends = {".".join(name.split(".")[kept:])[-200:].lower(): name for name in reversed(names)}
        if "*" in wanted:  # It most likely stands for a layer's number, so the first layer speaks for all.
            ends = {re.sub(r"\b\d+\b", "*", end): name for end, name in ends.items()}
        nearest = difflib.get_close_matches(wanted[-200:].lower(), ends, n=1, cutoff=0)[0]
        return f"The nearest path is {ends[nearest]!r}. Correct the pattern or remove the rule."


def _matching(pattern: str, names: list[str]) -> list[str]:
    # Looking for the pattern's longest plain run first is several times faster than matching every name.
    run = max(re.split(r"[*?]", pattern.partition("[")[0]), key=len)
    return list(filter(re.compile(fnmatch.translate(pattern)).match, [name for name in names if run in name]))
