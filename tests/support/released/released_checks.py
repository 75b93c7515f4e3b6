"""Checkpoints that the first release wrote load whole, and the run goes on as it did there."""

import importlib

import numpy as np
from released_runs import Run

import distcore as dc


def check_a_released_checkpoint_resumes_as_its_job_went_on(case):
    rt = case.rt
    run = Run(rt, importlib.import_module(f"released_{rt.backend.name}"), seed=1)
    dc.checkpoint.load(rt, run.folder / "checkpoint", run.state)
    found, expected = run.future(run.state["input"]), np.load(run.folder / "future.npz")
    case.expect(sorted(found) == sorted(expected))
    for name, wanted in expected.items():
        if name.startswith("now."):
            case.equal(found[name], wanted, name)
        else:  # Rounding depends on the processor and on the framework's version.
            case.close(found[name], wanted, name, rtol=1e-4, atol=1e-6)


def check_pytorchs_released_state_dicts_and_reordered_groups(case):
    if case.rt.backend.name != "torch":
        return
    framework = importlib.import_module("released_torch")
    run = Run(case.rt, framework, seed=1)
    loaded = dc.checkpoint.load(case.rt, run.folder / "state_dicts", framework.state_dicts(trained=False))
    expected = framework.state_dicts(trained=True)
    case.expect(list(loaded["optimizer"]["state"]) == [0, 1])
    case.close(loaded["optimizer"]["state"], expected["optimizer"]["state"])
    del run.state["schedule"]
    (groups := run.state["optimizer"].param_groups).reverse()
    dc.checkpoint.load(case.rt, run.folder / "checkpoint", run.state, allow_extra="schedule")
    case.expect([(group["lr"], group["weight_decay"]) for group in groups] == [(0.01, 0), (0.005, 0.1)])
