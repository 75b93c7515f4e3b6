import pytest

from distcore.cli import main
from distcore.cli.sizes import format_size, parse_size


@pytest.mark.parametrize(
    ("text", "size"), [("4096", 4096), ("100MB", 10**8), (" 97.5 mib", 102_236_160), ("2k", 2000)]
)
def test_sizes(text, size):
    assert parse_size(text) == size
    assert parse_size(format_size(size)) == pytest.approx(size, rel=1e-3)


@pytest.mark.parametrize(
    "arguments", ["--sizes=", "--sizes=-1", "--sizes=4TB", "--sizes=0", "--sizes=9GiB", "-n1"]
)
def test_bench_refuses_bad_arguments(arguments, capsys):
    assert main(["bench", arguments]) == 2
    assert capsys.readouterr().err.startswith("distcore: error: ")
