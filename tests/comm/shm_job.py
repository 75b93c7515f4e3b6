"""One rank of a job started by test_shm.py: `script directory rank world_size arguments...`."""

import itertools
import json
import sys
import time
from pathlib import Path

DIRECTORY, RANK, WORLD_SIZE = Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])
ARGUMENTS = sys.argv[4:]
EVERYONE = range(WORLD_SIZE)

_rounds = itertools.count()


def publish(name, value=None):
    draft = DIRECTORY / f"{name}.draft"
    draft.write_text(json.dumps(value))
    draft.rename(DIRECTORY / name)


def await_value(name):
    while not (DIRECTORY / name).exists():
        time.sleep(0.002)
    return json.loads((DIRECTORY / name).read_text())


def exchange(value):
    number = next(_rounds)
    publish(f"{number}-{RANK}", value)
    return [await_value(f"{number}-{rank}") for rank in EVERYONE]


def connect(timeout=60.0):
    # Imported late, so that a scenario can first take the extension away.
    from distcore.comm.shm import SharedMemory

    return SharedMemory(RANK, WORLD_SIZE, exchange, timeout)
