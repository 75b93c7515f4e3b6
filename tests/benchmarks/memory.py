"""Peak memory per rank under fsdp, as a share of that under data parallelism.

    python tests/benchmarks/memory.py torch jax tensorflow

Each job builds a perceptron of 100M parameters with `rt.create` and takes Adam steps on 4 processes. A rank's
figure is its peak resident memory less what it held after training a tiny model in the same way, which
loads the framework's code. `memory_BACKEND.py` has the `train(rt, plan, width, layers, batches)`.
"""

import argparse
import importlib
import io
import json
import re
import sys
from pathlib import Path

import numpy as np

import distcore as dc
from distcore.launch import LocalJob, launch

PLANS = {"data": dc.Plan(), "fsdp": dc.Plan(fsdp="data")}
WIDTH, LAYERS, ROWS, STEPS, PROCESSES = 2048, 24, 16, 3, 4
TARGET = 0.45
# glibc otherwise keeps freed blocks, which would count against whichever plan makes no effort to return them.
ALLOCATOR = {"MALLOC_MMAP_THRESHOLD_": str(1 << 20)}


def resident_mib(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def measure(backend, plan):
    def batches(width):
        return [
            np.random.default_rng(step).normal(size=(ROWS, width)).astype(np.float32) for step in range(STEPS)
        ]

    with dc.init(backend) as rt:
        train = importlib.import_module(f"memory_{backend}").train
        train(rt, PLANS[plan], 64, 2, batches(64))
        bare = resident_mib("VmRSS")
        loss = train(rt, PLANS[plan], WIDTH, LAYERS, batches(WIDTH))
        peak = rt.all_reduce(resident_mib("VmHWM") - bare, op="max")
        if rt.rank == 0:
            print("result", json.dumps([peak, loss]))


def run(backend, plan):
    output = io.BytesIO()
    job = LocalJob([sys.executable, __file__, "--rank-of", plan, backend], PROCESSES, environ=ALLOCATOR)
    if launch(job, timeout=1200, stdout=output):
        sys.exit(f"The {plan} job on {backend} failed.")
    return json.loads(re.search(rb"result (.*)", output.getvalue())[1])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("backends", nargs="+", choices=["torch", "jax", "tensorflow"])
    parser.add_argument("--rank-of", choices=PLANS, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.rank_of:
        measure(options.backends[0], options.rank_of)
        return
    print(f"{'backend':<12}{'data MiB':>10}{'fsdp MiB':>10}{'ratio':>8}   (target {TARGET})")
    for backend in options.backends:
        (data, data_loss), (fsdp, fsdp_loss) = run(backend, "data"), run(backend, "fsdp")
        np.testing.assert_allclose(fsdp_loss, data_loss, rtol=1e-3)
        print(f"{backend:<12}{data:10.0f}{fsdp:10.0f}{fsdp / data:8.2f}", flush=True)


if __name__ == "__main__":
    main()
