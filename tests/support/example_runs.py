"""Running the programs in docs/examples as a user does."""

import functools
import re
import sys
from pathlib import Path

import pytest
from launching import distcore_run, output_of

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "docs" / "examples"
PLANS = ["data", "tensor", "fsdp", "hybrid"]


def run_example(script, processes, *arguments, python=sys.executable, options=()):
    """Return the output. One process runs without the launcher."""
    launcher = distcore_run(f"-n{processes}", *options)[1:] if processes > 1 or options else []
    return output_of(python, *launcher, EXAMPLES / script, *arguments, cwd=EXAMPLES)


@functools.cache
def losses(backend, processes, python=sys.executable, plan=None):
    """Return the first and the final loss of 30 steps."""
    arguments = ["--steps", "30", *(["--plan", f"plans/{plan}.toml"] if plan else [])]
    output = run_example(f"train_{backend}.py", processes, *arguments, python=python)
    final = re.fullmatch(r"(?:\[0\] )?final loss: (\S+)", output.splitlines()[-1])
    return float(re.search(r"step 1/30 +loss (\S+)", output)[1]), float(final[1])


def training_test(backend, in_ci=True):
    """Without --full, plans are left to each framework's checks and to the interop tests."""
    runs = [pytest.param(4, plan, marks=pytest.mark.full) for plan in PLANS]

    @pytest.mark.parametrize(
        ("processes", "plan"), [pytest.param(2, None, marks=[pytest.mark.full] * (not in_ci)), *runs]
    )
    def test(processes, plan):
        first, final = losses(backend, processes, plan=plan)
        assert final == pytest.approx(losses(backend, 1)[1], rel=1e-4)
        assert final < 0.7 * first

    return test


def pipeline_test(backend, processes, devices):
    def test():
        options = ("--backend", backend, "--devices-per-process", str(devices))
        output = run_example("pipeline.py", processes, options=options)
        assert f"{processes * devices} stages match the sequential result" in output

    return test


def reduction_test(backend, in_ci=False):
    """Deferral changes the optimization, so its oracle is one process that defers too."""

    def final(processes, *options):
        output = run_example(f"train_{backend}.py", processes, "--steps", "30", *options)
        return float(re.search(r"final loss: (\S+)", output)[1])

    exact = pytest.param(["--all-reduce", "pscpu:1k:xring#2"], 1e-4, marks=pytest.mark.full)
    deferred = pytest.param(["--all-reduce", "rechd", "--defer"], 1e-4, marks=pytest.mark.full)
    compact = pytest.param(["--compression", "bf16"], 1e-2, marks=pytest.mark.full)

    @pytest.mark.parametrize(("options", "rel"), [exact, deferred, compact])
    def test_matches(options, rel):
        alone = final(1, "--defer") if "--defer" in options else losses(backend, 1)[1]
        assert final(3, *options) == pytest.approx(alone, rel=rel)

    def test_converges():
        loss = final(2, "--all-reduce", "xring#2", "--compression", "fp16", "--defer")
        assert loss < 0.7 * losses(backend, 1)[0]
        assert loss == pytest.approx(losses(backend, 1)[1], rel=0.1)

    return test_matches, test_converges if in_ci else pytest.mark.full(test_converges)
