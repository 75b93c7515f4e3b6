"""What comparing calls between ranks adds to a step of the training examples, and to one all-reduce.

    python tests/benchmarks/checks.py torch jax tensorflow

Each example runs as it is, in one job, with the checks on and off in the order on, off, off, on. The cost is
the median over those fours, with a 95% interval from resampling them. Use an idle machine.
"""

import argparse
import importlib
import sys
import time
from pathlib import Path

import numpy as np
from race import jobs, report
from race.figures import median_interval

from distcore.cluster.environment import SHARED_MEMORY

EXAMPLES = Path(__file__).resolve().parents[2] / "docs" / "examples"
COMPILERS = {"tensorflow": ("tensorflow", "function"), "jax": ("flax.nnx", "jit")}
PATTERN = (True, False, False, True)
WARM_UP = 5
TARGET = 0.02


def alternate(lanes, items, seconds):
    """Yield the items with the checks on and off in turn, and note how long the caller takes over each."""
    for number, item in enumerate(items):
        lanes.checking = PATTERN[number % len(PATTERN)]
        start = time.perf_counter()
        yield item
        seconds.append(time.perf_counter() - start)


def summary(seconds):
    fours = np.reshape(seconds, (-1, len(PATTERN)))[WARM_UP:]
    on, off = fours[:, PATTERN].mean(1), fours[:, np.logical_not(PATTERN)].mean(1)
    return np.median(off), median_interval(on - off)


def compile_twice(backend, lanes):
    """Checks are part of what is traced, so the example's step needs a compiled form for each setting."""
    module, name = COMPILERS[backend]
    library = importlib.import_module(module)
    original = getattr(library, name)

    def compiler(*arguments, **options):
        if not arguments or getattr(arguments[0], "__name__", "") != "train_step":
            return original(*arguments, **options)
        forms = {on: original(lambda *inputs: arguments[0](*inputs)) for on in (True, False)}
        return lambda *inputs: forms[lanes().checking](*inputs)

    setattr(library, name, compiler)


def measure(backend, steps):
    sys.path.insert(0, str(EXAMPLES))
    shared, example = map(importlib.import_module, ("byte_lm", f"train_{backend}"))
    state = {}

    def timed_steps(rt, options, _):
        lanes = state["lanes"] = rt._network.checks.lanes
        results = {name: [] for name in ("training step", "all_reduce, 4 KiB", "all_reduce, native, 16 MiB")}
        step, small, large = results.values()
        yield from alternate(lanes, enumerate(list(shared.batches(options)), 1), step)
        for seconds, length, algorithm, count in (
            (small, 1 << 10, "auto", 8000),
            (large, 1 << 22, "native", 120),
        ):
            tensor = rt.tensor(np.ones(length, np.float32))
            for _ in alternate(lanes, range(count), seconds):
                rt.all_reduce(tensor, algorithm=algorithm)
        state["results"] = {name: summary(seconds) for name, seconds in results.items()}

    shared.steps, shared.report = timed_steps, lambda *arguments: None
    if backend in COMPILERS:
        compile_twice(backend, lambda: state["lanes"])
    sys.argv[1:] = ["--steps", str((steps // len(PATTERN) + WARM_UP) * len(PATTERN))]
    example.main()
    return state["results"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backends", nargs="+", choices=("torch", "jax", "tensorflow"))
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("-n", "--processes", type=int, default=2, choices=range(2, 25), metavar="N")
    parser.add_argument("--no-shared-memory", action="store_true", help="take the path that joins hosts")
    options = parser.parse_args()
    environ, missed = {SHARED_MEMORY: str(int(not options.no_shared_memory))}, False
    report.heading("Backend", "Work", "Unchecked", "The checks add", "As a share (95% interval)")
    for backend in options.backends:
        results = jobs.on_ranks(options.processes, measure, backend, options.steps, environ=environ)
        for name, (base, costs) in results.items():
            share = report.spread(*(100 * costs / base), "%")
            report.row(backend, name, report.duration(base), report.duration(costs[1]), share)
        base, costs = results["training step"]
        missed |= costs[1] > TARGET * base
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
