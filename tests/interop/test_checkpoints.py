"""Checkpoints between every two frameworks, with one job of each to save and one to load."""

import functools
import re
from pathlib import Path

import numpy as np
import pytest
import s3_server
from conformance_jobs import QUICK_CODE
from example_runs import losses, run_example

import distcore as dc
from distcore.testing import run_checks

CHECKS = Path(__file__).with_name("zoo") / "checks.py"
# Processes, and devices in each.
SAVERS = {"torch": (4, 1), "jax": (2, 2), "tensorflow": (1, 4)}
LOADERS = {"torch": (3, 1), "jax": (1, 3), "tensorflow": (2, 1)}


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("zoo")

    @functools.cache
    def run(backend, select, processes, devices):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("ZOO_FOLDER", str(folder))
            if backend == "jax":
                patch.setenv("XLA_FLAGS", QUICK_CODE, prepend=" ")
            return run_checks(
                backend, CHECKS, select=select, processes=processes, devices_per_process=devices
            )

    return run


def loading(job, loader):
    for backend, size in SAVERS.items():
        job(backend, "saving", *size).require("saving")
    return job(loader, "loading", *LOADERS[loader])


@pytest.mark.parametrize("saver", SAVERS)
@pytest.mark.parametrize("loader", LOADERS)
def test_what_one_framework_saves_another_loads(job, saver, loader):
    loading(job, loader).require(f"loading_from_{saver}")


@pytest.mark.parametrize("loader", LOADERS)
@pytest.mark.parametrize("check", ["a_model_that_flattens", "a_schedule_needs_a_count_of_steps"])
def test_what_could_go_wrong_between_frameworks_is_right_or_refused(job, loader, check):
    loading(job, loader).require(f"loading_{check}")


def test_flax_and_keras_models_export_in_pytorchs_layout(job):
    loading(job, "torch").require("loading_what_the_others_export")


@pytest.fixture(params=["s3", pytest.param("directory", marks=pytest.mark.full)])
def run(request, tmp_path):
    if request.param == "directory":
        yield tmp_path
    else:
        with s3_server.serving():
            yield f"s3://{s3_server.BUCKET}/run"


def test_three_frameworks_in_turn_reach_the_loss_of_one_run(run):
    done = 0
    for backend, processes, plan, steps in [
        ("torch", 4, "hybrid", 10),
        ("jax", 2, "fsdp", 20),
        ("tensorflow", 1, "data", 30),
    ]:
        options = ["--plan", f"plans/{plan}.toml", "--steps", str(steps), "--checkpoint", run]
        output = run_example(f"train_{backend}.py", processes, *options)
        assert (f"resumed after step {done}" if done else "step 1/") in output
        done = steps
    final = float(re.fullmatch(r"final loss: (\S+)", output.splitlines()[-1])[1])
    assert final == pytest.approx(losses("torch", 1)[1], abs=1e-3)
    again = run_example("train_torch.py", 1, *options)
    assert again.splitlines() == ["resumed after step 30", output.splitlines()[-1]]


@pytest.mark.full
@pytest.mark.parametrize("backend", SAVERS)
def test_a_resumed_example_has_the_same_bits(tmp_path, backend):
    for run, steps in ("whole", 12), ("halves", 5), ("halves", 12):
        options = ["--plan", "plans/fsdp.toml", "--steps", str(steps), "--checkpoint", tmp_path / run]
        run_example(f"train_{backend}.py", 2, *options, "--save-every", "4")
    assert sorted(path.name for path in (tmp_path / "whole").glob("step-*")) == [
        "step-00000008",
        "step-00000012",
    ]
    np.testing.assert_equal(
        *(dc.checkpoint.read(tmp_path / run / "step-00000012") for run in ("whole", "halves"))
    )
