"""The plugin in the manual, and broken ones, installed for a fresh interpreter."""

import re

import pytest
from example_runs import EXAMPLES
from installed import run_with_plugin

FIND = "from distcore.allreduce.spec import find_algorithm as find; "
SIMULATE = ("-m", "distcore", "simulate", "--hosts=2", "--devices-per-host=3")


def offering(answer):
    return f"from distcore.hooks import hookimpl\n@hookimpl\ndef distcore_algorithms(): return {answer}"


CHAIN = (EXAMPLES / "plugin/distcore_mail/chain.py").read_text() + offering("{'chain': lambda _: Chain()}")


def test_a_plugin_is_loaded_only_for_its_own_names_and_then_runs(tmp_path):
    program = f"""
import sys, numpy as np, distcore as dc
{FIND}find("pscpu:2k:xring#2")
print("extra_plugin" in sys.modules, find("chain:1k:xring").algorithms[0])
with dc.init("numpy", devices_per_process=3) as rt:
    spec = dc.ShardingSpec(rt.mesh(data=3), ("data",))
    total = rt.manual(lambda x: rt.all_reduce(x, algorithm="chain"), spec, spec)
    print(rt.gather(total(rt.shard(np.arange(6), spec))))
find("chian")
"""
    done = run_with_plugin(tmp_path, CHAIN, "-c", program)
    assert done.stdout == "False Chain()\n[6 9 6 9 6 9]\n", done.stderr
    assert re.search(r"Did you mean 'chain'\? Use one of: auto, .*, chain\.$", done.stderr)


def test_simulate_ranks_a_plugin_only_if_its_schedule_is_right(tmp_path):
    assert re.search(r"^chain .* 10$", run_with_plugin(tmp_path, CHAIN, *SIMULATE).stdout, re.MULTILINE)
    output = run_with_plugin(tmp_path, CHAIN.replace("add=True", "add=False"), *SIMULATE).stdout
    assert "Left out chain: The schedule is not an all-reduce" in output


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        ("{'mine': 3}", "a dict from names to functions"),
        ("{'mine': int, 'xring': int}", "already provides 'xring'"),
        ("{'mine': int, 'a:b': int}", "'a:b' is not 1 to 64 letters"),
        ("{'mine': int}", "must return an AllReduceAlgorithm"),
    ],
)
def test_a_broken_plugin_is_reported_and_the_built_in_names_work(tmp_path, answer, cause):
    done = run_with_plugin(
        tmp_path, offering(answer), "-c", FIND + "print(find('xring').shards); find('mine')"
    )
    assert (done.stdout, done.code) == ("1\n", 1)
    assert cause in done.stderr
