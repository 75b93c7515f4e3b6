"""Spec strings, which name an algorithm for each size: ``name[#shards][:limit:name[#shards]]...``.

A name is built in, or comes from a plugin.
"""

import functools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn, TypeAlias

import attrs

from distcore import hooks
from distcore.allreduce.algorithm import AllReduceAlgorithm
from distcore.allreduce.algorithms import CopyToDevice, HalvingDoubling, HierarchicalCopy, Ring, Shuffle
from distcore.allreduce.algorithms.two_level import COMBINATIONS, TwoLevel
from distcore.allreduce.by_size import BySize
from distcore.allreduce.transports import Auto, Native, SharedThenNative
from distcore.errors import ArgumentError, BackendError, offer

Factory: TypeAlias = Callable[[int], AllReduceAlgorithm]
"""From a shard count to an algorithm."""

MAX_LENGTH = 1000

_SCALES = {"T": 1 << 40, "G": 1 << 30, "M": 1 << 20, "k": 1 << 10, "K": 1 << 10, "": 1}
_LIMIT = re.compile(r"([0-9]{1,19})([kKMGT]?)")
_SHARDS = re.compile(r"[0-9]{1,9}")
_NAME = re.compile(r"[\w./-]{1,64}", re.ASCII)


def _collective(shards: int) -> Native:
    if shards > 2:
        raise ArgumentError(f"The algorithm 'collective' has {shards} shards. Use 1 or 2.")
    return Native()


BUILT_IN: dict[str, Factory] = {
    "auto": lambda shards: Auto(),
    "native": lambda shards: Native(),
    "nccl": lambda shards: Native(),
    "collective": _collective,
    "shm/native": lambda shards: SharedThenNative(),
    "xring": Ring,
    "rechd": lambda shards: HalvingDoubling(),
    "psgpu": Shuffle,
    "pscpu": functools.partial(Shuffle, on_cpu=True),
    "copy": lambda shards: CopyToDevice(),
    "hierarchical": lambda shards: HierarchicalCopy(),
    "dgx1": lambda shards: HierarchicalCopy("dgx1"),
    "gcp_v100": lambda shards: HierarchicalCopy("gcp_v100"),
    **{name: functools.partial(TwoLevel, name) for name in COMBINATIONS},
}


def _checked(answer: Any) -> Mapping[str, Factory]:
    offered = hooks.factories(answer)
    for name in offered:
        if not _NAME.fullmatch(name):
            raise ValueError(f"the name {name!r:.100} is not 1 to 64 letters, digits or characters of _./-")
    return offered


@functools.cache
def _from_plugins() -> dict[str, Factory]:
    return hooks.collect("distcore_algorithms", _checked, taken=BUILT_IN)[0]


def all_names() -> list[str]:
    """Return every valid name. This loads the plugins."""
    return [*BUILT_IN, *_from_plugins()]


def _create(name: str, shards: int) -> AllReduceAlgorithm:
    """Return the algorithm of a valid name."""
    algorithm = (BUILT_IN.get(name) or _from_plugins()[name])(shards)
    if not isinstance(algorithm, AllReduceAlgorithm):
        raise BackendError(
            f"The plugin that provides the algorithm {name!r} returned a {type(algorithm).__name__}. "
            "Its function must return an AllReduceAlgorithm."
        )
    return algorithm


@attrs.frozen
class SizeRange:
    """One part of a spec string."""

    name: str
    shards: int = 1
    limit: int | None = None
    """The most elements that a tensor in this range has. The last range has no limit."""


def find_algorithm(algorithm: str | AllReduceAlgorithm) -> AllReduceAlgorithm:
    """Return the algorithm that a user's `algorithm=` stands for."""
    if isinstance(algorithm, str):
        return from_spec(algorithm)
    if isinstance(algorithm, AllReduceAlgorithm):
        return algorithm
    raise ArgumentError(
        f"algorithm is {algorithm!r:.100}. Give a spec string such as 'xring#2', or an AllReduceAlgorithm."
    )


@functools.lru_cache(maxsize=256)
def from_spec(spec: str, gpu_indices: tuple[int, ...] | None = None) -> AllReduceAlgorithm:
    """Return the algorithm of a spec string, whose rings visit each worker's devices in the order given."""
    ranges = parse_spec(spec)
    algorithms = [
        Ring(each.shards, gpu_indices) if each.name == "xring" else _create(each.name, each.shards)
        for each in ranges
    ]
    limits = [each.limit for each in ranges if each.limit is not None]
    return BySize(algorithms, limits) if limits else algorithms[0]


def parse_spec(spec: str) -> list[SizeRange]:
    """Return the ranges of a spec string, smallest first."""
    if len(spec) > MAX_LENGTH:
        raise ArgumentError(f"The all-reduce spec has {len(spec)} characters. Use at most {MAX_LENGTH}.")
    ranges: list[SizeRange] = []
    at, below = 0, -1
    for number, field in enumerate(spec.split(":")):
        if number % 2 == 0:
            ranges.append(_read_algorithm(spec, at, field))
        else:
            below = _read_limit(spec, at, field, below)
            ranges[-1] = attrs.evolve(ranges[-1], limit=below)
        at += len(field) + 1
    if ranges[-1].limit is not None:
        _refuse(spec, len(spec), "", "a colon and an algorithm for larger tensors must follow the last limit")
    return ranges


def format_spec(ranges: Sequence[SizeRange]) -> str:
    """Return the spec string that `parse_spec` reads as these ranges."""
    fields = []
    for each in ranges:
        fields.append(each.name if each.shards == 1 else f"{each.name}#{each.shards}")
        if (limit := each.limit) is not None:
            suffix = next(s for s, scale in _SCALES.items() if limit % scale == 0) if limit else ""
            fields.append(f"{limit // _SCALES[suffix]}{suffix}")
    return ":".join(fields)


def _read_algorithm(spec: str, at: int, field: str) -> SizeRange:
    name, mark, shards = field.partition("#")
    if name not in BUILT_IN and name not in _from_plugins():  # A built-in name loads no plugin.
        _refuse(spec, at, name, f"unknown algorithm {name!r:.80}" if name else "a name is missing", name)
    if mark and not (_SHARDS.fullmatch(shards) and int(shards) > 0):
        _refuse(spec, at + len(name) + 1, shards, "the number of shards must be a whole number, 1 or more")
    return SizeRange(name, int(shards) if mark else 1)


def _read_limit(spec: str, at: int, field: str, below: int) -> int:
    match = _LIMIT.fullmatch(field)
    if match is None:
        _refuse(spec, at, field, "a limit must be a whole number of elements, with or without k, M, G or T")
    limit = int(match[1]) * _SCALES[match[2]]
    if limit <= below:
        _refuse(spec, at, field, f"limits must rise, but {limit} follows {below}")
    return limit


def _refuse(spec: str, at: int, culprit: str, cause: str, name: str = "") -> NoReturn:
    def shown(text: str) -> str:  # One column a character, and nothing that a terminal would act on.
        return text.encode("unicode_escape").decode()

    raise ArgumentError(
        f"Invalid all-reduce spec: {cause}.\n"
        f"    {shown(spec)}\n"
        f"    {' ' * len(shown(spec[:at]))}{'^' * max(len(shown(culprit)), 1)}\n"
        "A spec is name[#shards], or several with limits between them, as in pscpu:32k:xring#2. "
        + offer(name, all_names())
    )
