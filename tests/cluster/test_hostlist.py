"""Host lists, against Slurm's own `scontrol show hostnames` from Debian's slurm-client."""

import random
import shutil

import pytest
from launching import run

from distcore.cluster.schedulers.hostlist import expand_counts, expand_hosts
from distcore.errors import ClusterError

KNOWN = {
    "gpu[08-11]": "gpu08 gpu09 gpu10 gpu11",
    "a,b[001,003],c": "a b001 b003 c",
    "a100-st-p4d-[9-10],a100-dy-1": "a100-st-p4d-9 a100-st-p4d-10 a100-dy-1",
    "r[1-2]n[3,05]": "r1n3 r1n05 r2n3 r2n05",
    "b,a b,,n[8-011]": "b a b n8 n9 n10 n11",
}


@pytest.fixture(scope="module")
def scontrol(tmp_path_factory):
    if not shutil.which("scontrol"):
        pytest.fail("These tests compare with scontrol: apt-get install slurm-client")
    configuration = tmp_path_factory.mktemp("slurm") / "slurm.conf"
    configuration.write_text("ClusterName=test\nSlurmctldHost=localhost\n")  # No controller is contacted.

    def show(text):
        done = run(
            "scontrol", "show", "hostnames", text, environ={"SLURM_CONF": str(configuration)}, timeout=30
        )
        return None if "Invalid hostlist" in done.stderr else done.stdout.split()

    return show


def random_range(rng):
    low = rng.choice([0, 1, 7, 8, 9, 97, 99, 998, 123456])
    first = str(low).zfill(rng.randint(1, 4))
    return rng.choice(
        [first, f"{first}-{str(low + rng.randint(0, 3)).zfill(rng.choice([1, len(first), 5]))}"]
    )


def random_item(rng):
    words = ["n", "gpu", "a-b-", "rack0", "x.y", "c1-", "_", "Z9z"]
    groups = [",".join(random_range(rng) for _ in range(rng.randint(1, 3))) for _ in range(rng.randint(0, 4))]
    return "".join(f"{rng.choice(words)}[{group}]" for group in groups) or rng.choice(words) + rng.choice(
        ["", "09", "10"]
    )


@pytest.mark.parametrize(("text", "hosts"), KNOWN.items())
def test_known_lists(scontrol, text, hosts):
    assert expand_hosts(text) == hosts.split() == scontrol(text)


@pytest.mark.parametrize("seed", range(5))
def test_random_lists_agree_with_scontrol(scontrol, seed):
    rng = random.Random(seed)
    for _ in range(40):
        text = ",".join(random_item(rng) for _ in range(rng.randint(1, 4)))
        assert expand_hosts(text) == scontrol(text), text


@pytest.mark.parametrize("text", ["a[3-1]", "a[]", "a[x]", "a[1,,2]", "a[1,]", "a[[1]]", "a[0-65536]"])
def test_what_scontrol_refuses_is_refused(scontrol, text):
    assert scontrol(text) is None
    with pytest.raises(ClusterError):
        expand_hosts(text)


def test_text_may_follow_the_last_brackets():
    assert expand_hosts("n[1-2]-ib") == ["n1-ib", "n2-ib"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a[1", "unpaired"),
        ("a]", "unpaired"),
        ("a[0-999999999999999999]", "more than 65536 hosts"),
        ("a" + "[0-9]" * 30, "more than 65536 hosts"),
        ("a[1-40000],b[1-40000]", "more than 65536 hosts"),
        pytest.param("a" * 300 + "[1-2]", "more than 255 characters in a name", id="long name"),
        pytest.param("[" * 10**6, "more than 131072 characters", id="long list"),
    ],
)
def test_limits(text, message):
    with pytest.raises(ClusterError, match=message):
        expand_hosts(text)


def test_task_counts():
    assert expand_counts("2(x3),1") == [2, 2, 2, 1]
    for text in ("2(3)", "", "1(x999999999)"):
        with pytest.raises(ClusterError):
            expand_counts(text)
