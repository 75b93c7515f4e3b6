"""Saving and loading on two processes, against a plain write, torch.distributed.checkpoint and Orbax.

    python tests/benchmarks/checkpoint.py [torch] [jax] [scaling] [--directory DIR]

The state is 32 float32 matrices of 16 MiB, saved split by rows and loaded split by columns. The contestants
take turns, each figure is the median of the slowest rank's times, and every load is compared with the values
that were saved. A peer is represented by the best of its settings. Before a cold load, the files are evicted
from the page cache. Extra memory is the growth of a rank's peak resident size, not counting the new arrays
that a load returns on JAX. On a busy machine, `--cpu` gives steadier figures, though not the disk's part.

`checkpoint_BACKEND.py` has `peers(rt)`: for each setting, a `save(path, state)` and a `load(path, like)`.
"""

import argparse
import collections
import ctypes
import gc
import importlib
import os
import shutil
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from race import jobs, report
from race.figures import in_order, on_slowest_rank, resident_mib

import distcore as dc

PARTS = ("torch", "jax", "scaling")
PROCESSES, SIDE, COUNT = 2, 2048, 32
PLAIN, OURS = "write and fsync", "distcore"
MEMORY = "Save, MiB", "Load, MiB"


class Bench:
    """One rank of the job."""

    def __init__(self, rt, directory, clock):
        self.rt, self.directory, self.clock = rt, directory, clock
        mesh = rt.mesh(data=-1)
        self.rows, self.columns = (dc.ShardingSpec(mesh, dims) for dims in [("data", None), (None, "data")])
        self.ours = (
            lambda p, state: dc.checkpoint.save(rt, p, state),
            lambda p, like: dc.checkpoint.load(rt, p, like),
        )
        self.times, self.memory = collections.defaultdict(list), collections.defaultdict(float)

    def prepare(self, side, count):
        """Make the state. Its values are random, as trained weights are, so compression gains little."""
        self.base = np.random.default_rng(0).standard_normal((side, side), np.float32)
        self.names = [f"layer{n:05d}" for n in range(count)]
        return {
            name: self.rt.shard(self.base + np.float32(n), self.rows) for n, name in enumerate(self.names)
        }

    def blank(self):
        ones = np.ones_like(self.base)
        return {name: self.rt.shard(ones, self.columns) for name in self.names}

    def rounds(self, most, seconds, least=1):
        """Count rounds, until another as long as the last would end too late."""
        deadline = time.monotonic() + seconds
        for number in range(most):
            start = time.monotonic()
            yield number
            is_late = 2 * time.monotonic() - start > deadline
            if any(self.rt.backend.job.exchange(is_late)) and number + 1 >= least:
                return

    def check(self, state):
        mine = self.base[self.columns.slices(self.base.shape, self.rt.rank)].copy()
        for n, name in enumerate(self.names):
            if not np.array_equal(self.rt.local_shards(state[name])[0], mine + np.float32(n)):
                sys.exit(f"{name} was loaded wrongly.")

    def measure(self, label, function, *arguments, grows=False):
        gc.collect()
        # A virtual machine returns idle memory to its host, and whoever touches it next pays for that.
        np.ones(min(len(self.names) * self.base.nbytes // PROCESSES, 1 << 29) * 3 // 2, np.uint8)
        ctypes.CDLL(None).malloc_trim(0)  # Or freed memory would be used again, unseen.
        Path("/proc/self/clear_refs").write_text("5")
        before = resident_mib("VmRSS")
        if grows:
            before += len(self.names) * self.base.nbytes / PROCESSES / 2**20
        result, seconds, extra = on_slowest_rank(
            self.rt, lambda: function(*arguments), lambda: resident_mib("VmHWM") - before, self.clock
        )
        self.times[label].append(seconds)
        self.memory[label] = max(self.memory[label], extra)
        return result

    def median(self, *label):
        return np.median(self.times[label])

    def write_plainly(self, path, arrays):
        path.mkdir(exist_ok=True)
        with open(path / str(self.rt.rank), "wb") as file:
            for array in arrays:
                file.write(array.data)
            file.flush()
            os.fsync(file.fileno())

    def save(self, name, save, state):
        path = self.directory / name.replace(" ", "_")
        if name == PLAIN:
            state = [np.asarray(self.rt.local_shards(tensor)[0]) for tensor in state.values()]
        self.on_first_rank(lambda: (shutil.rmtree(path, ignore_errors=True), os.sync()))
        self.measure((name, "save"), save, path, state)
        return path

    def load(self, name, load, path, like, cache):
        if cache == "cold":
            self.on_first_rank(lambda: evict(path))
        self.check(self.measure((name, cache), load, path, like, grows=self.rt.backend.name == "jax"))

    def on_first_rank(self, work):
        self.rt.barrier()
        if self.rt.rank == 0:
            work()
        self.rt.barrier()


def evict(path):
    os.sync()
    for file in filter(Path.is_file, path.rglob("*")):
        with file.open("rb") as opened:
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def compare(bench, count, rounds, seconds, with_peers):
    peers = (
        importlib.import_module(f"checkpoint_{bench.rt.backend.name}").peers(bench.rt) if with_peers else {}
    )
    contestants = [(PLAIN, (bench.write_plainly, None)), (OURS, bench.ours), *peers.items()]
    state = bench.prepare(SIDE, count)
    for number in bench.rounds(rounds + 1, seconds, least=2):
        if number == 1:  # The first round warms everyone up. Its memory counts.
            bench.times.clear()
        for name, (save, load) in in_order(number, contestants):
            path = bench.save(name, save, state)
            for cache in ("cold", "warm") if load else ():
                bench.load(name, load, path, bench.blank(), cache)
            bench.on_first_rank(lambda path=path: shutil.rmtree(path))
        path = bench.directory / "background"
        bench.measure(("snapshot",), dc.checkpoint.save_async, bench.rt, path, state).wait()

    rows = [(PLAIN, bench.median(PLAIN, "save"), "", "", "", "")]
    for name in (OURS, *peers):
        times = [bench.median(name, what) for what in ("save", "cold", "warm")]
        loading = max(bench.memory[name, "cold"], bench.memory[name, "warm"])
        rows.append((name, *times, round(bench.memory[name, "save"]), round(loading)))
    ratio = bench.median(OURS, "save") / bench.median(PLAIN, "save")
    notes = [f"Over {len(bench.times[OURS, 'save'])} rounds, save / plain: {ratio:.2f} (target 1.15 at most)"]
    for cache in ("cold", "warm") if peers else ():
        best = min(bench.median(name, cache) for name in peers)
        notes.append(f"{cache} load: {best / bench.median(OURS, cache):.2f} times as fast as the peer's best")
    notes.append(f"an asynchronous save blocks for {bench.median('snapshot'):.3f} s")
    return [(bench.rt.backend.name, "Save, s", "Cold load, s", "Warm load, s", *MEMORY), *rows], notes


def scale(bench, rounds, seconds):
    rows = [("Tensors", "MiB", "Plain write, s", "Save, s", "Load, s", *MEMORY)]
    for side, count in [*((SIDE, COUNT * n) for n in (1, 3, 10)), *((64, n) for n in (1000, 3000, 10_000))]:
        bench.times.clear()
        bench.memory.clear()
        state = bench.prepare(side, count)
        for _ in bench.rounds(rounds, seconds):
            plain = bench.save(PLAIN, bench.write_plainly, state)
            bench.on_first_rank(lambda plain=plain: shutil.rmtree(plain))
            path = bench.save(OURS, bench.ours[0], state)
        del state
        for _ in bench.rounds(rounds, seconds):
            bench.load(OURS, bench.ours[1], path, bench.blank(), "cold")
        labels = [(PLAIN, "save"), (OURS, "save"), (OURS, "cold")]
        times = [bench.median(*label) for label in labels]
        memory = [round(bench.memory[label]) for label in labels[1:]]
        rows.append((count, round(count * bench.base.nbytes / 2**20), *times, *memory))
    return rows, []


def measure(part, directory, options):
    """Return a table, with its heading first, and notes on it."""
    with dc.init("torch" if part == "scaling" else part) as rt:
        bench = Bench(rt, directory, time.process_time if options.cpu else time.perf_counter)
        if part == "scaling":
            return scale(bench, min(options.rounds, 3), options.seconds / 6)
        return compare(bench, options.tensors, options.rounds, options.seconds, not options.no_peers)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)} (default: all)")
    parser.add_argument(
        "--directory", help="on the disk to measure, with 11 GiB free (default: a temporary one)"
    )
    parser.add_argument("--rounds", type=int, default=7, help="at most")
    parser.add_argument("--seconds", type=float, default=105, help="for the rounds of each framework")
    parser.add_argument("--cpu", action="store_true", help="count processor time, not elapsed time")
    parser.add_argument("--tensors", type=int, default=COUNT, help="of 16 MiB, for torch and jax")
    parser.add_argument("--no-peers", action="store_true")
    options = parser.parse_args()
    if set(options.parts) - set(PARTS):
        parser.error(f"the parts are {', '.join(PARTS)}")
    for part in options.parts or PARTS:
        with tempfile.TemporaryDirectory(dir=options.directory) as directory:
            # Unpinned, so that the peers' threads may use every core.
            table, notes = jobs.on_ranks(
                PROCESSES, measure, part, Path(directory).resolve(), options, pinned=False
            )
        report.table(*table)
        print("", *notes, sep="\n")


if __name__ == "__main__":
    main()
