"""The algorithms that `distcore simulate` and `distcore bench --tune` compare."""

from distcore.allreduce.spec import all_names, find_algorithm
from distcore.comm.topology import Topology
from distcore.errors import ArgumentError

MAX_CANDIDATES = 100
_SYNONYMS = ("nccl", "collective")


def every_candidate(topology: Topology) -> list[str]:
    """Return a spec for each name, plugins' too. Shuffles come with one shard, and with all they can use."""
    specs = [name for name in all_names() if name not in _SYNONYMS]
    widest = {"psgpu": topology.size, "pscpu": len(topology.by_process)}
    return specs + [f"{name}#{shards}" for name, shards in widest.items() if shards > 1]


def listed_candidates(text: str) -> list[str]:
    """Return the distinct specs in the value of ``--algorithms``, or say what is wrong with one."""
    specs = list(dict.fromkeys(spec.strip() for spec in text.split(",")))
    if len(specs) > MAX_CANDIDATES:
        raise ArgumentError(f"--algorithms lists {len(specs)} specs. Give at most {MAX_CANDIDATES}.")
    for spec in specs:
        find_algorithm(spec)
    return specs
