"""Peak memory per rank under fsdp, as a share of that under data parallelism.

    python tests/benchmarks/memory.py torch jax tensorflow

Each job builds a perceptron of 100M parameters with `rt.create` and takes Adam steps on 4 processes. A rank's
figure is its peak resident memory less what it held after training a tiny model in the same way, which
loads the framework's code. `memory_BACKEND.py` has the `train(rt, plan, width, layers, batches)`.
"""

import argparse
import importlib

import numpy as np
from race import jobs, report
from race.figures import resident_mib

import distcore as dc

PLANS = {"data": dc.Plan(), "fsdp": dc.Plan(fsdp="data")}
WIDTH, LAYERS, ROWS, STEPS, PROCESSES = 2048, 24, 16, 3, 4
TARGET = 0.45
# glibc otherwise keeps freed blocks, which would count against whichever plan makes no effort to return them.
ALLOCATOR = {"MALLOC_MMAP_THRESHOLD_": str(1 << 20)}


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
        return float(rt.all_reduce(resident_mib("VmHWM") - bare, op="max")), float(loss)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("backends", nargs="+", choices=["torch", "jax", "tensorflow"])
    backends = parser.parse_args().backends
    report.heading("Backend", "Data parallel, MiB", "fsdp, MiB", "Ratio", "Target")
    for backend in backends:
        (data, data_loss), (fsdp, fsdp_loss) = (
            jobs.on_ranks(PROCESSES, measure, backend, plan, environ=ALLOCATOR) for plan in PLANS
        )
        np.testing.assert_allclose(fsdp_loss, data_loss, rtol=1e-3)
        report.row(
            backend, round(data), round(fsdp), fsdp / data, report.target(TARGET, fsdp / data <= TARGET)
        )


if __name__ == "__main__":
    main()
