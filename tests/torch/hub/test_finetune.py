"""Fine-tuning a pretrained model. It is downloaded, so only `tox -e hub` runs this."""

import functools
import re

import pytest
from example_runs import run_example


@functools.cache
def losses(processes, *arguments):
    output = run_example("finetune_smollm.py", processes, "--steps", "3", *arguments)
    return [float(loss) for loss in re.findall(r"loss:? (\S+)", output)]


@pytest.mark.timeout(600)
@pytest.mark.parametrize(("processes", "plan"), [(2, "data"), (2, "fsdp"), (3, "llama_tensor")])
def test_a_plan_matches_one_process(processes, plan):
    assert len(losses(1)) == 4
    assert losses(processes, "--plan", f"plans/{plan}.toml") == pytest.approx(losses(1), rel=1e-4)
