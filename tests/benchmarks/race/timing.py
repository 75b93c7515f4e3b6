"""Running rows: checking each contender's results, finding its best setting, and timing all in turn."""

import contextlib
import itertools
import math
import sys

import numpy as np
import pytest
from network_hosts import network_hosts

from race.delay import delayed
from race.figures import in_order
from race.jobs import Job, Kind

SAMPLE_SECONDS = 0.04
WARMED_SECONDS = 0.05
"""If any call is quicker, all are made once before each sample, to align ranks and fill the caches."""
LONG_SECONDS = 0.3
"""A call that takes longer varies less, so fewer samples choose its setting."""
TRIAL_ROUNDS, LONG_TRIAL_ROUNDS = 5, 3
HOPELESS = 1.5
"""A setting whose first calls take this many times the best one's is not tried further."""


class Entry:
    """A contender with one setting, in one job."""

    _keys = itertools.count()

    def __init__(self, job, row, contender, setting):
        self.job, self.key, self.calls, self.seconds = job, next(self._keys), 1, math.inf
        words = [f"{name}={value}" for name, value in setting.items()]
        words += ["heap kept"] * any(name == "MALLOC_TRIM_THRESHOLD_" for name, _ in job.kind.environ)
        self.setting = ", ".join([*words, "pinned" if job.kind.pinned else "not pinned"])
        self.numbers = job.ask("prepare", self.key, contender.trial, {**row.arguments, **setting})
        for _ in range(3):
            self.seconds = min(self.seconds, self.sample(self.seconds < WARMED_SECONDS))
            self.calls = max(round(SAMPLE_SECONDS / self.seconds), 1)
            if self.seconds > LONG_SECONDS and len(self.numbers[0]) > 1:  # The checked steps have warmed it.
                break

    def sample(self, warm):
        """Return the seconds per call on the slowest rank."""
        return max(self.job.ask("measure", self.key, self.calls, warm))

    def forget(self):
        """Return by how many MiB a rank has grown at most. That is this entry's only in a job of its own."""
        return max(self.job.ask("forget", self.key))


def in_turn(entries, rounds):
    """Return each entry's samples."""
    samples = {entry: [] for entry in entries}
    warm = min(entry.seconds for entry in entries) < WARMED_SECONDS
    for number in range(rounds):
        for entry in in_order(number, entries):
            samples[entry].append(entry.sample(warm))
    return list(samples.values())


def best(entries):
    quickest = min(entry.seconds for entry in entries)
    hopeful = [entry for entry in entries if entry.seconds < HOPELESS * quickest]
    rounds = LONG_TRIAL_ROUNDS if quickest > LONG_SECONDS else TRIAL_ROUNDS
    samples = in_turn(hopeful, rounds) if len(hopeful) > 1 else [[quickest]]
    winner = hopeful[np.argmin(np.median(samples, 1))]
    for entry in entries:
        if entry is not winner:
            entry.forget()
    return winner


def measure(row, jobs, rounds):
    fields = [
        [Entry(jobs[kind], row, each, setting) for kind in Kind.of(row, each) for setting in each.settings]
        for each in row.contenders
    ]
    for contender, entries in zip(row.contenders, fields, strict=True):
        for entry in entries:
            told = f"{row}: {contender.name} ({entry.setting}) has another result than distcore."
            wanted = [fields[0][0].numbers[0]] * row.processes
            np.testing.assert_allclose(entry.numbers, wanted, row.tolerance, err_msg=told)
    finalists = list(map(best, fields))
    samples = in_turn(finalists, rounds)
    contenders = [
        {"name": each.name, "setting": entry.setting, "target": each.target, "seconds": seconds}
        | {"growth_mib": entry.forget()}
        for each, entry, seconds in zip(row.contenders, finalists, samples, strict=True)
    ]
    return {"backend": row.backend, "title": row.title, "contenders": contenders}


def run(rows, rounds):
    """Yield each row's result. A job lives from the first row that needs it to the last."""
    with contextlib.ExitStack() as stack:
        try:
            hosts = stack.enter_context(network_hosts(2)) if any(row.hosts for row in rows) else None
        except pytest.skip.Exception as reason:
            print(f"The rows on two hosts are left out: {reason}", file=sys.stderr)
            hosts, rows = None, [row for row in rows if not row.hosts]
        if any(row.delayed for row in rows):
            stack.enter_context(delayed(hosts))
        needs = [{kind for each in row.contenders for kind in Kind.of(row, each)} for row in rows]
        jobs = {}
        stack.callback(lambda: [job.close() for job in jobs.values()])
        for number, row in enumerate(rows):
            for kind in needs[number] - jobs.keys():
                jobs[kind] = Job(kind, hosts)
            for job in jobs.values():
                job.ask("wait")
            yield measure(row, jobs, rounds)
            for kind in jobs.keys() - set().union(*needs[number + 1 :]):
                jobs.pop(kind).close()
