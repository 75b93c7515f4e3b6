"""Writes the fixtures beside it, with the release that they stand for. They are never written again.

    git worktree add ../released 7009973
    cd ../released && pip install . && cd -
    python tests/support/released/make.py torch jax tensorflow

Each folder gets a checkpoint from the middle of the second pass over the input, and ``future.npz``: what the
job did from there, without being interrupted.
"""

import importlib
import sys
from pathlib import Path

import numpy as np

import distcore as dc
from distcore.launch import LocalJob, launch

PROCESSES = 4


def write(name):
    import released_runs

    with dc.init(name) as rt:
        run = released_runs.Run(rt, importlib.import_module(f"released_{name}"), seed=0)
        run.train(run.state["input"])
        batches = iter(run.state["input"])
        run.train([next(batches)])
        dc.checkpoint.save(rt, run.folder / "checkpoint", run.state)
        future = run.future(batches)
        if hasattr(run.framework, "state_dicts"):
            dc.checkpoint.save(rt, run.folder / "state_dicts", run.framework.state_dicts(trained=True))
        if rt.rank == 0:
            np.savez_compressed(run.folder / "future.npz", **future)


if __name__ == "__main__":
    if sys.argv[1] == "--rank":
        write(sys.argv[2])
    else:
        for name in sys.argv[1:]:
            command = [sys.executable, str(Path(__file__).resolve()), "--rank", name]
            if code := launch(LocalJob(command=command, processes=PROCESSES, backend=name), timeout=200):
                sys.exit(code)
