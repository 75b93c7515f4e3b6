"""A cluster's description in ``DISTCORE_CLUSTER``, which `distcore run` passes to its processes."""

import json
from collections.abc import Mapping
from typing import Any

from distcore.cluster import checks, documents, roles
from distcore.cluster import environment as env
from distcore.cluster.job_spec import JobSpec
from distcore.errors import ClusterError, offer
from distcore.reading import brief

MAX_VARIABLE_BYTES = (128 << 10) - 64
"""Linux starts no process that has a longer variable."""

KEYS = tuple(
    key
    for key in (*roles.JOBS, *documents.SETTINGS, "job", "task", "split_id", "present_devices")
    if key != "coordinator"
)
"""The arguments of `Cluster` that have no variable of their own."""


def from_document(document: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments of `Cluster` that a description adds to rank and world size."""
    with checks.prefixing(f"{env.CLUSTER}: "):
        for key, value in document.items():
            if key not in KEYS:
                raise ClusterError(f"Unknown key {brief(key)}. {offer(key, KEYS)}")
            if key in roles.JOBS:
                document[key] = documents.spec_from_table(key, value)
    return document


def describe(arguments: Mapping[str, Any], defaults: Mapping[str, Any], implied: Mapping[str, Any]) -> str:
    """Return a cluster's arguments as JSON, or "" if they are those `implied` by its rank and world size."""
    if all(arguments[key] == implied[key] for key in KEYS):
        return ""
    document = {
        key: documents.spec_to_table(value) if isinstance(value := arguments[key], JobSpec) else value
        for key in KEYS
        if arguments[key] != defaults[key] or key in ("mode", "job", "task", "worker")
    }
    text = json.dumps(document, separators=(",", ":"))
    if len(text) > MAX_VARIABLE_BYTES:
        raise ClusterError(
            f"The cluster's description takes {len(text)} bytes, and a variable holds {MAX_VARIABLE_BYTES}. "
            "Let each task call Cluster.from_file(path).for_task(job, index) instead."
        )
    return text
