"""Tuning when ranks see different things. The algorithms under test come from an installed plugin."""

import re

from installed import run_with_plugin

PLUGIN = """
import time, attrs
from distcore.allreduce.transports import Auto
from distcore.allreduce import AllReduceAlgorithm
from distcore.hooks import hookimpl

@attrs.frozen
class Lopsided(AllReduceAlgorithm):
    slow: bool

    def all_reduce(self, peers, tensors, op, *, overwrite=False):
        sums = Auto().all_reduce(peers, tensors, op)
        if peers.index == 1 and self.slow:
            time.sleep(0.2)
        return sums if self.slow else [each + peers.index for each in sums]

@hookimpl
def distcore_algorithms():
    return {"slow": lambda shards: Lopsided(True), "wrong": lambda shards: Lopsided(False)}
"""

JOB = """
import distcore as dc
from distcore.cli.tuning import tune

with dc.init("torch") as rt:
    for specs in (["slow", "xring"], ["auto", "wrong"], ["auto", "copy"][: rt.rank + 1]):
        try:
            print("result:", tune(rt, [10], specs, False))
        except dc.DistcoreError as error:
            print("result:", str(error).split(";")[0])
"""


def test_all_ranks_reach_the_same_verdict(tmp_path):
    (job := tmp_path / "job.py").write_text(JOB)
    done = run_with_plugin(tmp_path, PLUGIN, "-m", "distcore", "run", "-n", "2", str(job))
    assert done.code == 0, done.stderr
    for rank in range(2):
        assert re.findall(rf"\[{rank}\] result: (.*)", done.stdout) == [
            "xring",
            "The wrong all-reduce of 10 values is wrong on rank 1.",
            "The ranks have different algorithms to compare",
        ]
