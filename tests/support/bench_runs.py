"""Checks what `distcore bench` prints. How fast it is belongs to the benchmark, not to a test."""

import subprocess
import sys


def bench_test(backend):
    def test():
        command = [sys.executable, "-m", "distcore", "bench", "--backend", backend, "--sizes", "4KiB,1.5MiB"]
        done = subprocess.run(command, capture_output=True, text=True, timeout=250)
        assert done.returncode == 0, done.stderr
        title, heading, *rows = (line.removeprefix("[0] ") for line in done.stdout.splitlines())
        assert title.startswith(backend)
        assert heading.split() == ["size", "auto", "ms", "GB/s", "native", "ms", "GB/s", "speed-up"]
        assert [row.split()[:2] for row in rows] == [["4", "KiB"], ["1.5", "MiB"]]
        assert all(float(row.split()[column]) > 0 for row in rows for column in (2, 4))

    return test
