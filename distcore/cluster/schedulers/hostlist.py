"""Slurm's compressed lists, of hosts and of tasks per host."""

import itertools
import math
import re

from distcore.errors import ClusterError
from distcore.reading import brief

MAX_HOSTS = 1 << 16
MAX_CHARACTERS = 1 << 17
MAX_NAME_CHARACTERS = 255

_ITEM = re.compile(r"(?:[^\s,\[\]]|\[[^\[\]]*+\])++")
_RANGE = re.compile(r"([0-9]{1,18})(?:-([0-9]{1,18}))?")
_REPEAT = re.compile(r"([0-9]{1,9})(?:\(x([0-9]{1,9})\))?")


def expand_hosts(text: str) -> list[str]:
    """Return the names in a list such as ``gpu[08-11],login``, as ``scontrol show hostnames`` does."""
    _check_size(len(text), MAX_CHARACTERS, "characters")
    if re.search(r"[\[\]]", re.sub(r"\[[^\[\]]*+\]", "", text)):
        raise ClusterError(f"{brief(text)} is not a host list: its brackets are unpaired or nested.")
    hosts: list[str] = []
    for item in _ITEM.findall(text):
        pieces = re.split(r"[\[\]]", item)
        literals, groups = pieces[::2], [_ranges(group) for group in pieces[1::2]]
        longest = sum(max(max(width, len(str(r[-1]))) for r, width in group) for group in groups)
        _check_size(sum(map(len, literals)) + longest, MAX_NAME_CHARACTERS, "characters in a name")
        count = math.prod(sum(len(numbers) for numbers, _ in group) for group in groups)
        _check_size(len(hosts) + count, MAX_HOSTS, "hosts")
        choices = [[f"{n:0{width}}" for numbers, width in group for n in numbers] for group in groups]
        # In Slurm's order the last group varies fastest, and then the first, the second and so on.
        for picks in itertools.product(*choices[-2::-1], *choices[-1:]):
            in_order = (*picks[-2::-1], *picks[-1:], "")
            hosts.append("".join(a + b for a, b in zip(literals, in_order, strict=True)))
    return hosts


def expand_counts(text: str) -> list[int]:
    """Return the numbers in a list such as ``2(x3),1``."""
    _check_size(len(text), MAX_CHARACTERS, "characters")
    counts: list[int] = []
    for item in text.split(","):
        if not (match := _REPEAT.fullmatch(item)):
            raise ClusterError(f"{brief(text)} is not a list of task counts, such as 2(x3),1.")
        _check_size(len(counts) + int(match[2] or 1), MAX_HOSTS, "hosts")
        counts += [int(match[1])] * int(match[2] or 1)
    return counts


def _ranges(group: str) -> list[tuple[range, int]]:
    """Return each range's numbers, and the width to which they are padded: that of the first as written."""
    ranges = []
    for part in group.split(","):
        match = _RANGE.fullmatch(part)
        if not match or not (numbers := range(int(match[1]), int(match[2] or match[1]) + 1)):
            raise ClusterError(f"{brief(part)} is not a number or a rising range, such as 08-11.")
        ranges.append((numbers, len(match[1])))
    return ranges


def _check_size(size: int, limit: int, what: str) -> None:
    if size > limit:
        raise ClusterError(f"The list has more than {limit} {what}, which is the limit.")
