"""Planning for a job too large to run here: 10,000 parameters on 4,096 devices, one to a process.

    python tests/benchmarks/planning.py [--rounds N]

The plan is read from its file and applied, as `rt.distribute` does. The manifest is rank 0's work for a save
of those parameters, without file access: taking the state apart, sharing out the slices, decoding and merging
every rank's result, and encoding the result. It is read back and checked. Each round has a fresh process.
"""

import argparse
import contextlib
import tempfile
import time
from pathlib import Path

import numpy as np
from race import jobs, report

import distcore as dc
from distcore.backend import Parameter, Tiling
from distcore.checkpoint.api import enter
from distcore.checkpoint.state.saving import contents_of
from distcore.checkpoint.store import CheckpointGroup, manifest, names
from distcore.checkpoint.store.files import open_folder
from distcore.checkpoint.store.markers import decode_result, encode_result
from distcore.checkpoint.store.outline import Outline
from distcore.checkpoint.store.writing import merge_results
from distcore.parameters import use_by_name

DEVICES, LAYERS, WIDTH = 4096, 1000, 8192
TARGET_SECONDS = 2
PLAN = """
fsdp = "data"
[mesh]
data = -1
model = 8
[rules]
"*.attention.query" = { out = "model" }
"*.attention.key" = { out = "model" }
"*.attention.value" = { out = "model" }
"*.attention.output" = { in = "model" }
"*.mlp.up" = { out = "model" }
"*.mlp.down" = { in = "model" }
"""


def parameters():
    """Ten to a layer. The hidden sizes vary, and most do not divide."""
    for layer in range(LAYERS):
        hidden = 3 * WIDTH + 1001 * (layer % 7)
        shapes = {f"attention.{name}.weight": (WIDTH, WIDTH) for name in ("query", "key", "value", "output")}
        shapes |= {"mlp.up.weight": (WIDTH, hidden), "mlp.up.bias": (hidden,)}
        shapes |= {"mlp.down.weight": (hidden, WIDTH), "mlp.down.bias": (WIDTH,)}
        shapes |= {"first_norm.weight": (WIDTH,), "second_norm.weight": (WIDTH,)}
        for path, shape in shapes.items():
            owner, _, name = f"layers.{layer}.{path}".rpartition(".")
            yield Parameter(shape, "float32", (use_by_name(owner, name, shape),))


def results(save_id, tensors):
    """Return what each rank would hand in."""
    sums = np.random.default_rng(0).bytes(8 * tensors)
    file = {"first_tensor": 0, "size": 1 << 30, "checksum": "0" * 16}
    return [
        encode_result(
            {
                "files": [{"name": names.data_name(save_id, r, DEVICES, 0), "writer": r, **file}],
                "nonfinite": [],
                "checksums": sums,
            }
        )
        for r in range(DEVICES)
    ]


def one_round():
    seconds = {}

    @contextlib.contextmanager
    def timed(part):
        start = time.perf_counter()
        yield
        seconds[part] = time.perf_counter() - start

    with tempfile.TemporaryDirectory() as folder, dc.init("numpy") as rt:
        Path(folder, "plan.toml").write_text(PLAN)
        devices = [dc.Device(number, number, 0, host=number // 8) for number in range(DEVICES)]
        with timed("plan"):
            described = list(parameters())
            specs = dc.Plan.from_file(Path(folder, "plan.toml")).apply(described, devices).specs

        # Tensors without memory, in a job whose other ranks all say what this one does.
        state = {p.path: dc.Tiled(None, Tiling(p.shape, specs[p.path]), p.dtype) for p in described}
        group, framework = (
            CheckpointGroup(0, DEVICES, lambda value, combine: combine(dict.fromkeys(range(DEVICES), value))),
            enter(rt)[1],
        )
        handed_in = results(save_id := names.new_save_id(), len(state))
        with timed("manifest: the state"):
            contents = contents_of(group, framework, "numpy", state)
        with timed("manifest: the writers"):
            outline = Outline(contents, 0, DEVICES)
        with timed("manifest: the results"):
            merged = merge_results(map(decode_result, handed_in))
        with timed("manifest: the text"):
            text = outline.manifest(save_id, *merged)
        seconds["manifest"] = sum(seconds.values()) - seconds["plan"]
        seconds["both"] = seconds["plan"] + seconds["manifest"]

        Path(folder, names.MANIFEST).write_bytes(text)
        with timed("reading it back"):
            stored = manifest.read(open_folder(folder)).tensors
    if {each.key: each.shape for each in stored} != {each.path: each.shape for each in described}:
        raise SystemExit("The manifest does not list the parameters.")
    return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rounds", type=int, default=7)
    rounds = [jobs.call_apart(one_round) for _ in range(parser.parse_args().rounds)]
    print(f"{10 * LAYERS:,} parameters on {DEVICES:,} devices; the target is {TARGET_SECONDS} s")
    report.heading("Part", "Median, s", "Least", "Most")
    for part in rounds[0]:
        times = [each[part] for each in rounds]
        report.row(part, np.median(times), min(times), max(times))


if __name__ == "__main__":
    main()
