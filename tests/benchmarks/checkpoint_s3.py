"""Saving to and loading from an S3 server on loopback, against a plain parallel upload and download.

    python tests/benchmarks/checkpoint_s3.py [--weed PATH]

The server is SeaweedFS if its program `weed` is found, and otherwise moto. The state and the method are those
of checkpoint.py. In a plain transfer each of the two ranks moves 256 MiB of contiguous memory with obstore,
without checksums, in parts as large and as many at a time as distcore's.
"""

import argparse
import os
import shutil
import sys
import tempfile
import time
from concurrent import futures
from pathlib import Path

import numpy as np
import obstore
from checkpoint import COUNT, PROCESSES, SIDE, Bench

import distcore as dc
from distcore.checkpoint.store.folder import PART_BYTES, TRANSFERS
from distcore.launch import LocalJob, launch

sys.path.append(str(Path(__file__).parents[1] / "support"))
import s3_server
import store_servers


def upload(client, key, data):
    chunks = (data[start : start + PART_BYTES].data for start in range(0, len(data), PART_BYTES))
    obstore.put(client, key, chunks, chunk_size=PART_BYTES, max_concurrency=TRANSFERS)


def download(client, key, size, write):
    def fetch(start):
        write(start, obstore.get_range(client, key, start=start, length=min(PART_BYTES, size - start)))

    with futures.ThreadPoolExecutor(TRANSFERS) as pool:
        list(pool.map(fetch, range(0, size, PART_BYTES)))


def compare(bench, rounds, seconds):
    rt, url = bench.rt, f"s3://{s3_server.BUCKET}/checkpoint"
    client, key = obstore.store.from_url(f"s3://{s3_server.BUCKET}"), f"plain-{rt.rank}"
    state = bench.prepare(SIDE, COUNT)
    data = np.concatenate([rt.local_shards(tensor)[0] for tensor in state.values()]).reshape(-1).view("u1")
    back = np.ones_like(data)

    def to_memory(start, piece):
        back[start : start + len(piece)] = np.frombuffer(piece, "u1")

    def to_file():
        with tempfile.TemporaryFile() as file:
            download(client, key, len(data), lambda start, piece: os.pwrite(file.fileno(), piece, start))

    def plain_download():
        back[:] = 0
        bench.measure(("download",), download, client, key, len(data), to_memory)
        if not np.array_equal(back, data):
            sys.exit("The plain download is wrong.")

    saves = [
        lambda: bench.measure(("upload",), upload, client, key, data),
        lambda: bench.measure(("save",), dc.checkpoint.save, rt, url, state),
    ]
    loads = [
        plain_download,
        lambda: bench.measure(("download to a file",), to_file),
        lambda: bench.check(bench.measure(("load",), dc.checkpoint.load, rt, url, bench.blank())),
    ]
    for contestants in (saves, loads):
        for number in bench.rounds(rounds + 1, seconds / 2, least=2):
            for contestant in contestants[:: -1 if number % 2 else 1]:
                contestant()

    for times in bench.times.values():
        del times[0]  # The first round warms everyone up. Its memory counts.
    for own, peer in [("save", "upload"), ("load", "download"), ("load", "download to a file")]:
        ours, theirs = bench.median(own), bench.median(peer)
        bench.say(
            f"{own} {ours:.2f} s, {peer} {theirs:.2f} s: {ours / theirs:.2f} times (target 1.2 at most) over "
            f"{len(bench.times[own,])} rounds, with {bench.memory[own,]:.0f} MiB more on a rank (under 128)"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--weed", default=shutil.which("weed"), help="the program of SeaweedFS")
    parser.add_argument("--rounds", type=int, default=7, help="at most")
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--rank", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.rank:
        with dc.init("torch") as rt:
            return compare(Bench(rt, None, time.perf_counter), options.rounds, options.seconds)
    with store_servers.seaweedfs(options.weed) if options.weed else s3_server.serving():
        command = [sys.executable, __file__, "--rank", *sys.argv[1:]]
        sys.exit(launch(LocalJob(command, PROCESSES, pin=False), timeout=3600))


if __name__ == "__main__":
    main()
