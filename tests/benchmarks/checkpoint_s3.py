"""Saving to and loading from an S3 server on loopback, against a plain parallel upload and download.

    python tests/benchmarks/checkpoint_s3.py [--weed PATH] [--cpu]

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

import numpy as np
import obstore
from checkpoint import COUNT, PROCESSES, SIDE, Bench
from race import jobs, report
from race.figures import in_order

import distcore as dc
from distcore.checkpoint.store.folder import PART_BYTES, TRANSFERS

# isort: split
# Importing `race` has put tests/support on the path.
import s3_server
import store_servers

TARGET = 1.2
COLUMNS = "Work", "distcore, s", "Plain", "Plain, s", "Ratio", "Target", "Rounds", "Extra MiB (under 128)"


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
            for contestant in in_order(number, contestants):
                contestant()

    for times in bench.times.values():
        del times[0]  # The first round warms everyone up. Its memory counts.
    rows = []
    for own, peer in [("save", "upload"), ("load", "download"), ("load", "download to a file")]:
        ours, theirs = bench.median(own), bench.median(peer)
        ratio = ours / theirs, report.target(TARGET, ours / theirs <= TARGET)
        rows.append((own, ours, peer, theirs, *ratio, len(bench.times[own,]), round(bench.memory[own,])))
    return rows


def measure(rounds, seconds, cpu):
    with dc.init("torch") as rt:
        return compare(Bench(rt, None, time.process_time if cpu else time.perf_counter), rounds, seconds)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--weed", default=shutil.which("weed"), help="the program of SeaweedFS")
    parser.add_argument("--rounds", type=int, default=7, help="at most")
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--cpu", action="store_true", help="count the ranks' processor time")
    options = parser.parse_args()
    with store_servers.seaweedfs(options.weed) if options.weed else s3_server.serving():
        rows = jobs.on_ranks(PROCESSES, measure, options.rounds, options.seconds, options.cpu, pinned=False)
    report.table(COLUMNS, *rows)


if __name__ == "__main__":
    main()
