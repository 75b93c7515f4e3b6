"""A rank that makes another call than the predicted one, which its peer has launched without comparing it."""

import re

import pytest
from launching import distcore_run, run

PROGRAM = """
import sys
import torch
import distcore as dc

with dc.init("torch", timeout=300) as rt:
    model = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(3)))
    model = rt.distribute(model, dc.Plan(fsdp="data"))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in range(6):
        x = rt.shard_batch(torch.ones(2, 256))
        if step == 5 and rt.rank == 1:
            model[1](x) if sys.argv[1] == "skips a block" else rt.barrier()
        model(x).sum().backward()
        optimizer.step()
        print("stepped", step, flush=True)
"""


@pytest.mark.parametrize(
    ("fault", "call"),
    [
        pytest.param("skips a block", r"gather the block with 1\.weight", marks=pytest.mark.full),
        ("waits in a barrier", "barrier"),
    ],
)
def test_the_job_ends_with_both_calls_before_any_update(tmp_path, fault, call):
    (script := tmp_path / "train.py").write_text(PROGRAM)
    ending = run(*distcore_run("-n", 2, script, fault), environ={"DISTCORE_SHARED_MEMORY": "0"}, timeout=200)
    assert ending.code == 1, ending
    assert re.search(rf"(?s)Ranks disagree.* 0 +all_gather.* 1 +{call}.*same layers", ending.stderr), ending
    assert ending.stdout.count("stepped 4") == 2
    assert "stepped 5" not in ending.stdout
