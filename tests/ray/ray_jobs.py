"""Trains each framework's example on a local Ray cluster, and prints what the workers reported."""

import contextlib
import io
import json
import os
import re
import runpy
import signal
import sys
import tempfile
import threading
import time
from pathlib import Path

import ray
import ray.train
from ray.train import FailureConfig, RunConfig, ScalingConfig

from distcore.ray import DistcoreTrainer

EXAMPLES = Path(__file__).parents[2] / "docs" / "examples"


def die_after_a_checkpoint(folder):
    while not list(folder.glob("run/step-*/manifest.json")):
        time.sleep(0.005)
    (folder / "died").touch()
    os.kill(os.getpid(), signal.SIGKILL)


def train(config):
    folder, rank = Path(config["folder"]), ray.train.get_context().get_world_rank()
    if config["dies"] and rank == 1 and not (folder / "died").exists():
        threading.Thread(target=die_after_a_checkpoint, args=[folder], daemon=True).start()
    sys.path.insert(0, str(EXAMPLES))
    sys.argv = ["train", "--steps=30", f"--checkpoint={folder / 'run'}", "--save-every=5"]
    with contextlib.redirect_stdout(io.StringIO()) as output:
        runpy.run_path(str(EXAMPLES / f"train_{config['backend']}.py"), run_name="__main__")
    (folder / f"output-{rank}").write_text(output.getvalue())


def run(backend, dies):
    with tempfile.TemporaryDirectory() as folder:
        DistcoreTrainer(
            train,
            train_loop_config={"backend": backend, "folder": folder, "dies": dies},
            scaling_config=ScalingConfig(num_workers=2),
            run_config=RunConfig(storage_path=folder, failure_config=FailureConfig(max_failures=int(dies))),
        ).fit()
        output = "".join(path.read_text() for path in Path(folder).glob("output-*"))
    return {"losses": re.findall(r"final loss: (\S+)", output), "resumed": "resumed after" in output}


if __name__ == "__main__":
    ray.init(num_cpus=2, include_dashboard=False, object_store_memory=80 << 20, _plasma_directory=sys.argv[1])
    results = {backend: run(backend, dies=backend == "torch") for backend in sys.argv[2:]}
    Path(sys.argv[1], "results.json").write_text(json.dumps(results))
