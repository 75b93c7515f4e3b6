"""The time and memory of a Llama step, against an earlier commit of distcore.

    python tests/benchmarks/release.py 7009973

The model is transformers' own, with its own loss and AdamW. No row is padded, so every commit gets the same
weights. A rank's memory is its peak resident size, less what it held before it built the model.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from race import PINNED, Contender, Row, report, timing

HERE = Path(__file__).resolve().parent
LAYOUTS = ("data-parallel", "fsdp", "tensor-parallel")
TARGET = 1.03


def install(commit, folder):
    source, target = Path(folder, "source"), Path(folder, "installed")
    subprocess.run(["git", "clone", "--quiet", "--no-checkout", HERE.parents[1], source], check=True)
    subprocess.run(["git", "checkout", "--quiet", commit], cwd=source, check=True)
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", target, source]
    subprocess.run(pip, check=True)
    return str(target)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("commit")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--plans", nargs="+", choices=LAYOUTS, default=LAYOUTS)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        earlier = {"PYTHONPATH": os.pathsep.join([install(options.commit, folder), *sys.path])}
        work = {
            "job": "joining:distcore_torch",
            "trial": "steps_llama:with_any_release",
            "pinnings": PINNED,
            "apart": True,
        }
        pair = [Contender("distcore", **work), Contender(options.commit, **work, environ=earlier)]
        rows = [
            Row("torch", plan, pair, {"layout": plan, "blocks": 12}, tolerance=1e-4) for plan in options.plans
        ]
        print(f"Each ratio is this checkout's figure over that of {options.commit}.")
        report.heading("Plan", "Time (quartiles)", "Memory", "MiB", "Earlier MiB", "Target")
        for result in timing.run(rows, options.rounds):
            ((_, speed_ups),) = report.speed_ups(result)
            times = 1 / speed_ups[::-1]
            ours, theirs = (each["growth_mib"] for each in result["contenders"])
            target = report.target(TARGET, max(times[1], ours / theirs) <= TARGET)
            report.row(
                result["title"], report.spread(*times), ours / theirs, round(ours), round(theirs), target
            )


if __name__ == "__main__":
    main()
