"""`distcore bench --tune`: find the fastest algorithm for each size on a running job."""

import math
import zlib
from collections.abc import Hashable, Mapping, Sequence

import attrs

from distcore.allreduce.cost import schedule_of
from distcore.allreduce.schedule import Round
from distcore.allreduce.spec import SizeRange, find_algorithm, format_spec, parse_spec
from distcore.cli.candidates import every_candidate
from distcore.cli.sizes import format_size
from distcore.cli.timing import check_sums, measure, say
from distcore.comm.topology import Topology
from distcore.errors import ArgumentError
from distcore.runtime import Runtime

MARGIN = 1.05
"""How much faster a rival must be to displace an algorithm, so that noise does not add ranges."""


def tune(rt: Runtime, counts: Sequence[int], listed: Sequence[str] | None, inplace: bool) -> str:
    """Print each candidate's times, and return the best spec string, which is the same on every rank."""
    counts = sorted(set(counts))
    specs = _agreed(rt, _distinct_candidates(rt) if listed is None else listed)
    width = max(map(len, [*specs, "ms"]))
    times = {count: dict(zip(specs, measure(rt, specs, count, inplace), strict=True)) for count in counts}
    say(rt, f"{'ms':<{width}}" + "".join(f"{format_size(4 * count):>12}" for count in counts))
    for spec in specs:
        say(rt, f"{spec:<{width}}" + "".join(f"{times[count][spec] * 1e3:12.3f}" for count in counts))
    best = choose(times)
    for count in counts:
        check_sums(rt, [best], count, inplace)
    return best


def choose(times: Mapping[int, Mapping[str, float]]) -> str:
    """Return a spec string from the algorithms' seconds at each element count. The first wins near ties."""
    ranges: list[SizeRange] = []
    current, below = None, 0
    for count, seconds in sorted(times.items()):
        good = [spec for spec in seconds if seconds[spec] <= min(seconds.values()) * MARGIN]
        if current not in good:
            if ranges:
                ranges[-1] = attrs.evolve(ranges[-1], limit=_between(below, count))
            current = good[0]
            ranges += parse_spec(current)
        below = count
    return format_spec(ranges)


def _between(low: int, high: int) -> int:
    """Return a limit that admits `low` and not `high`: the power of two nearest their middle, if it does."""
    middle = math.isqrt(low * high)
    power = 1 << round(math.log2(middle))
    return power if low <= power < high else middle


def _distinct_candidates(rt: Runtime) -> list[str]:
    """Return the algorithms that can run on this job. Of those that would do the same, keep the first."""
    topology = Topology.of(rt.devices)
    distinct: dict[Hashable, str] = {}
    for spec in every_candidate(topology):
        try:
            algorithm = find_algorithm(spec)
            algorithm.check(topology)
        except ArgumentError:
            continue
        schedule = schedule_of(algorithm, topology, on_cpu=rt.backend.device_type == "cpu")
        if schedule is None:
            distinct[spec] = spec
            continue
        steps = tuple(
            (frozenset(step.transfers()), step.width, step.add, step.on_cpu)
            if isinstance(step, Round)
            else step
            for step in schedule.steps
        )
        distinct.setdefault(steps, spec)
    return list(distinct.values())


def _agreed(rt: Runtime, specs: Sequence[str]) -> Sequence[str]:
    digest = zlib.crc32(",".join(specs).encode()) >> 1
    if rt.all_reduce(digest, op="min") != rt.all_reduce(digest, op="max"):
        raise ArgumentError(
            f"The ranks have different algorithms to compare; rank {rt.rank} has {', '.join(specs)}. "
            "Install the same plugins on every host, or give all ranks the same --algorithms."
        )
    return specs
