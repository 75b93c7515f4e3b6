"""The environment variables through which a launcher describes a job to its processes."""

import json
from collections.abc import Mapping
from typing import Any

from distcore.errors import ClusterError

PREFIX = "DISTCORE_"
RANK = "DISTCORE_RANK"
WORLD_SIZE = "DISTCORE_WORLD_SIZE"
LOCAL_RANK = "DISTCORE_LOCAL_RANK"
LOCAL_WORLD_SIZE = "DISTCORE_LOCAL_WORLD_SIZE"
COORDINATOR = "DISTCORE_COORDINATOR"
CLUSTER = "DISTCORE_CLUSTER"
TOKEN = "DISTCORE_TOKEN"
INTERFACE = "DISTCORE_INTERFACE"
BACKEND = "DISTCORE_BACKEND"
DEVICES_PER_PROCESS = "DISTCORE_DEVICES_PER_PROCESS"
SHARED_MEMORY = "DISTCORE_SHARED_MEMORY"
ATTEMPT = "DISTCORE_ATTEMPT"
JOURNAL = "DISTCORE_JOURNAL"
LOG = "DISTCORE_LOG"
REPORTS = "DISTCORE_REPORTS"

MAX_JSON_CHARACTERS = 1 << 20


def read_count(environ: Mapping[str, str], name: str) -> int | None:
    """Return the non-negative integer in a variable, or None if it is unset or empty."""
    text = environ.get(name, "").strip()
    if not text:
        return None
    if not (text.isascii() and text.isdigit() and len(text) < 10):
        raise ClusterError(f"{name} is {text[:40]!r}. Set it to a whole number, or unset it.")
    return int(text)


def read_json(environ: Mapping[str, str], name: str) -> dict[str, Any]:
    """Return the JSON object in a variable, which is empty if the variable is unset or empty."""
    text = environ.get(name, "").strip()
    if len(text) > MAX_JSON_CHARACTERS:
        raise ClusterError(f"{name} has {len(text)} characters. Keep it to {MAX_JSON_CHARACTERS}.")
    try:
        document = json.loads(text or "{}")
    except (ValueError, RecursionError) as error:
        raise ClusterError(f"{name} is not valid JSON: {error!s:.200}. Correct it, or unset it.") from None
    if not isinstance(document, dict):
        raise ClusterError(f"{name} is {text[:40]!r}. Set it to a JSON object, or unset it.")
    return document
