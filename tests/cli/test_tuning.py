import random

import pytest

from distcore.allreduce.spec import parse_spec
from distcore.cli import main
from distcore.cli.tuning import MARGIN, choose


@pytest.mark.parametrize(
    ("rows", "spec"),
    [
        ([(1, 2, 3), (1, 2, 3), (1, 2, 3)], "auto"),
        ([(1.04, 1, 3), (1, 1, 1), (1.01, 2, 1)], "auto"),
        ([(2, 1, 3), (1, 1.04, 3), (3, 2, 1)], "xring#2:64k:rechd"),
        ([(1, 2, 3), (2, 1, 3), (1, 2, 3)], "auto:4k:xring#2:64k:auto"),
    ],
)
def test_a_range_starts_only_where_a_rival_is_clearly_faster(rows, spec):
    counts, specs = (1 << 10, 1 << 14, 1 << 18), ("auto", "xring#2", "rechd")
    assert (
        choose({n: dict(zip(specs, row, strict=True)) for n, row in zip(counts, rows, strict=True)}) == spec
    )


def test_the_chosen_spec_parses_and_is_near_the_best_at_every_measured_size():
    rng = random.Random(0)
    for _ in range(300):
        counts = rng.sample(range(1, rng.choice([8, 100, 1 << 30])), 5)
        times = {count: {name: 1 + rng.random() for name in ("auto", "copy", "rechd")} for count in counts}
        ranges = parse_spec(choose(times))
        for count, seconds in times.items():
            name = next(each.name for each in ranges if each.limit is None or count <= each.limit)
            assert seconds[name] <= min(seconds.values()) * MARGIN


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--algorithms=xring", "Add --tune"),
        ("--tune --algorithms=xring,ring", "Did you mean 'xring'"),
        ("--tune --algorithms=copy:1k:xring", "finds the size limits itself"),
        ("--tune --sizes=" + ",".join(["4"] * 33), "at most 32"),
        ("--tune --algorithms=" + ",".join(f"xring#{k}" for k in range(1, 102)), "at most 100"),
    ],
    ids=lambda value: value[:30],
)
def test_bad_arguments_are_refused_before_a_job_starts(arguments, message, capsys):
    assert main(["bench", *arguments.split()]) == 2
    assert message in capsys.readouterr().err
