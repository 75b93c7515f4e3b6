"""The environment variables through which a launcher describes a job to its processes."""

from collections.abc import Mapping

from distcore.errors import ClusterError

PREFIX = "DISTCORE_"
RANK = "DISTCORE_RANK"
WORLD_SIZE = "DISTCORE_WORLD_SIZE"
LOCAL_RANK = "DISTCORE_LOCAL_RANK"
LOCAL_WORLD_SIZE = "DISTCORE_LOCAL_WORLD_SIZE"
COORDINATOR = "DISTCORE_COORDINATOR"
TOKEN = "DISTCORE_TOKEN"
BACKEND = "DISTCORE_BACKEND"
DEVICES_PER_PROCESS = "DISTCORE_DEVICES_PER_PROCESS"
SHARED_MEMORY = "DISTCORE_SHARED_MEMORY"


def read_count(environ: Mapping[str, str], name: str) -> int | None:
    """Return the non-negative integer in a variable, or None if it is unset or empty."""
    text = environ.get(name, "").strip()
    if not text:
        return None
    if not (text.isascii() and text.isdigit() and len(text) < 10):
        raise ClusterError(f"{name} is {text[:40]!r}. Set it to a whole number, or unset it.")
    return int(text)
