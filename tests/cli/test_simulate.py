import pytest

from distcore.allreduce.spec import BUILT_IN
from distcore.cli import main
from distcore.cli.sizes import parse_bandwidth


def simulate(capsys, arguments):
    assert main(["simulate", *arguments.split()]) == 0
    preamble, table = capsys.readouterr().out.split("\n\n")
    assert "modelled, not measured" in preamble
    rows = [line.split() for line in table.splitlines()[1:]]
    times = {row[0]: float(row[1]) for row in rows if row[0] != "Left"}
    return times, [" ".join(row) for row in rows if row[0] == "Left"]


def test_a_large_cluster_is_ranked(capsys):
    times, left_out = simulate(capsys, "--hosts 128 --devices-per-host 8 --size 100MB")
    assert set(times) == set(BUILT_IN) - {"nccl", "collective", "gcp_v100"} | {"psgpu#1024", "pscpu#1024"}
    assert list(times.values()) == sorted(times.values())
    assert times["nccl/xring"] < times["xring"] < times["hierarchical"] < times["copy"]
    assert [line.split(":")[0] for line in left_out] == ["Left out gcp_v100"]


def test_the_options_set_the_links(capsys):
    links = "--network-bandwidth 8Gbit/s --network-latency 500 --cpu-bandwidth 500MB/s --cpu-latency 250"
    times, _ = simulate(capsys, f"--hosts 2 --devices-per-host 1 --size 4MB --algorithms xring,pscpu {links}")
    assert times == {"xring": 2 * (0.5 + 2), "pscpu": 2 * (0.75 + 8)}
    links = "--cpu --device-bandwidth 2GB/s --device-latency 0"
    times, _ = simulate(capsys, f"--devices-per-host 2 --size 4MB --algorithms pscpu,copy:1k:xring {links}")
    assert times == {"copy:1k:xring": 2, "pscpu": 4}


@pytest.mark.parametrize(
    ("text", "rate"), [("25GB/s", 25e9), ("400Gbit/s", 50e9), ("100 Gbps", 12.5e9), ("1.5KiB/s", 1536)]
)
def test_bandwidths(text, rate):
    assert parse_bandwidth(text) == rate


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--hosts=0", "Give 2 to 8192"),
        ("--hosts=-2 --devices-per-host=-2", "Give 2 to 8192"),
        ("--hosts=99999999999", "Give 2 to 8192"),
        ("--devices-per-process=3", "whole number of processes"),
        ("--size=3", "at least 4"),
        ("--size=big", "not a size"),
        ("--network-bandwidth=100G", "not a bandwidth"),
        ("--network-bandwidth=0GB/s", "bandwidth above 0"),
        ("--cpu-latency=nan", "finite latency"),
        ("--algorithms=ring", "Did you mean 'xring'"),
        ("--algorithms=", "a name is missing"),
        ("--algorithms=xring#9", "9 shards but 8 devices"),
    ],
)
def test_bad_arguments_are_refused(arguments, message, capsys):
    assert main(["simulate", *arguments.split()]) == 2
    assert message in capsys.readouterr().err
