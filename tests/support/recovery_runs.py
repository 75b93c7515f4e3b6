"""The training examples, killed and restarted."""

import contextlib
import os
import random
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from example_runs import EXAMPLES, losses
from trace_files import read_trace

STEPS = 30
PATIENCE = 600


def saved_step(folder):
    return max((int(path.parent.name[5:]) for path in folder.glob("step-*/manifest.json")), default=0)


def children(pid):
    found = []
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            found += [int(stat.parent.name)] * (stat.read_text().rpartition(")")[2].split()[1] == str(pid))
    return found


def ranks_of(launcher, attempt):
    """Return the processes of one attempt, which are the children of the launcher's supervisor."""
    found = {}
    for pid in (pid for supervisor in children(launcher.pid) for pid in children(supervisor)):
        with contextlib.suppress(OSError):
            environ = Path(f"/proc/{pid}/environ").read_text().split("\0")
            if f"DISTCORE_ATTEMPT={attempt}" in environ:
                found[next(each for each in environ if each.startswith("DISTCORE_RANK="))] = pid
    return [found[rank] for rank in sorted(found)]


def run_killed(backend, folder, processes, kills, seed, options, arguments=()):
    """Kill one rank of each of the first attempts, at random moments, and return the output."""
    rng, checkpoints = random.Random(seed), folder / "killed"
    command = [sys.executable, "-m", "distcore", "run", "--no-pin", f"-n{processes}", *options]
    command += [f"train_{backend}.py", f"--steps={STEPS}", f"--checkpoint={checkpoints}", "--save-every=2"]
    with contextlib.ExitStack() as stack:
        log = stack.enter_context(open(folder / "log", "w"))
        launcher = stack.enter_context(
            subprocess.Popen([*command, *arguments], cwd=EXAMPLES, stdout=log, stderr=log)
        )
        stack.callback(launcher.terminate)
        for attempt in range(kills):
            # Some way past a new checkpoint, so that a kill may land in a step, a collective or a save.
            target = None
            deadline = time.monotonic() + PATIENCE
            while target is None or saved_step(checkpoints) < target:
                assert launcher.poll() is None, (folder / "log").read_text()
                assert time.monotonic() < deadline
                if target is None and ranks_of(launcher, attempt):
                    target = saved_step(checkpoints) + rng.choice([2, 4])
                time.sleep(0.01 if target else 0.2)
            ranks = ranks_of(launcher, attempt)
            time.sleep(rng.uniform(0, 0.08))
            os.kill(rng.choice(ranks), signal.SIGKILL)
        assert launcher.wait(PATIENCE) == 0, (folder / "log").read_text()
    output = (folder / "log").read_text()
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
