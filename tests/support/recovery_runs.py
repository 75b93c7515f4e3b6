"""The training examples, killed and restarted."""

import os
import random
import re
import signal
import time

import pytest
from example_runs import EXAMPLES, losses
from launching import Process, children, distcore_run, environ_of
from trace_files import read_trace

STEPS = 30


def saved_step(folder):
    return max((int(path.parent.name[5:]) for path in folder.glob("step-*/manifest.json")), default=0)


def ranks_of(launcher, attempt):
    """Return the processes of one attempt, which are the children of the launcher's supervisor."""
    found = {}
    for pid in (pid for supervisor in children(launcher.pid) for pid in children(supervisor)):
        if f"DISTCORE_ATTEMPT={attempt}" in (environ := environ_of(pid)):
            found[next(each for each in environ if each.startswith("DISTCORE_RANK="))] = pid
    return [found[rank] for rank in sorted(found)]


def run_killed(backend, folder, processes, kills, seed, options, arguments=()):
    """Kill one rank of each of the first attempts, at random moments, and return the output."""
    rng, checkpoints = random.Random(seed), folder / "killed"
    command = distcore_run(f"-n{processes}", *options, f"train_{backend}.py", f"--steps={STEPS}")
    command += [f"--checkpoint={checkpoints}", "--save-every=2", *arguments]
    with Process(*command, cwd=EXAMPLES) as launcher:
        for attempt in range(kills):
            launcher.wait_until(lambda attempt=attempt: ranks_of(launcher, attempt), pause=0.2)
            # Some way past a new checkpoint, so that a kill may land in a step, a collective or a save.
            target = saved_step(checkpoints) + rng.choice([2, 4])
            launcher.wait_until(lambda target=target: saved_step(checkpoints) >= target, pause=0.01)
            ranks = ranks_of(launcher, attempt)
            time.sleep(rng.uniform(0, 0.08))
            os.kill(rng.choice(ranks), signal.SIGKILL)
        ending = launcher.wait()
    assert ending.code == 0, str(ending)
    output = ending.output
    assert len(re.findall(r"^distcore: rank \d was killed by SIGKILL$", output, re.MULTILINE)) == kills, (
        output
    )
    assert output.count("resumed after step") == kills, output
    return output


def final_loss(output):
    """Seven decimals tell any two float32 numbers above 1 apart."""
    return float(re.search(r"final loss: (\S+)", output)[1])


def killed_test(backend, in_ci=False):
    @pytest.mark.timeout(1800)
    def test(tmp_path):
        options = ["--max-restarts=3", f"--trace={tmp_path / 'out.json'}"]
        assert (
            final_loss(run_killed(backend, tmp_path, 2, 3, 2, options))
            == losses(backend, 2, plan=None)[1]
            > 1
        )
        ranks = read_trace(tmp_path / "out.json")
        assert list(ranks) == ["rank 0", "rank 1"]
        assert all(any(each["args"].get("bytes") for each in slices) for slices in ranks.values())
        assert {"checkpoint save", "checkpoint load"} <= {each["name"] for each in ranks["rank 0"]}

    return test if in_ci else pytest.mark.full(test)


def shrinking_test(backend):
    @pytest.mark.full
    @pytest.mark.timeout(1800)
    def test(tmp_path):
        options = ["--max-restarts=2", "--min-processes=2"]
        output = run_killed(backend, tmp_path, 3, 2, 0, options, ["--plan=plans/fsdp.toml"])
        assert re.findall(r"restart \d of 2, on (\d) processes", output) == ["3", "2"]
        assert final_loss(output) == pytest.approx(losses(backend, 1)[1], abs=1e-3)

    return test
