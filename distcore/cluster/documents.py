"""A cluster's fields as plain values, for the cluster file and for ``DISTCORE_CLUSTER``."""

import json
from collections.abc import Collection, Mapping
from typing import Any

import attrs

from distcore.cluster import checks, roles
from distcore.cluster import environment as env
from distcore.cluster.job_spec import JobSpec
from distcore.errors import ClusterError
from distcore.reading import brief

SPEC_KEYS = tuple(field.name for field in attrs.fields(JobSpec) if field.init)
SETTINGS = (
    "mode",
    "coordinator",
    "logdir",
    "eager",
    "tf_data_service_address",
    "reporting_job",
    "do_eval",
    "in_unit_test",
    "add_summary",
    "require_sequential_input_order",
    "xla_device",
    "enable_asserts",
    "enable_check_numerics",
)
"""The arguments of `Cluster`, besides its job specs, that a file may give."""
ENCODED = tuple(
    key
    for key in (*roles.JOBS, *SETTINGS, "job", "task", "split_id", "present_devices")
    if key != "coordinator"
)
"""The arguments of `Cluster` that have no variable of their own."""
_MAX_VARIABLE_BYTES = (128 << 10) - 64
"""Linux starts no process that has a longer variable."""


def spec_from_table(job: str, table: object, top_keys: Collection[str] = ()) -> JobSpec:
    """Build a job spec. An error names the key as ``job.key``."""
    if not isinstance(table, Mapping):
        raise ClusterError(f"{job} is {brief(table)}. Make it a table: [{job}], and below it replicas = 1.")
    for key in table:
        if key not in SPEC_KEYS:
            misplaced = key in top_keys and key not in roles.JOBS
            remedy = (
                "Move it above the first [table] header." if misplaced else checks.suggest(key, SPEC_KEYS)
            )
            raise ClusterError(f"Unknown key {brief(f'{job}.{key}')}. {remedy}")
    with checks.prefixing(f"{job}."):
        return JobSpec(**table)


def decode(document: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments of `Cluster` in the JSON object of ``DISTCORE_CLUSTER``."""
    with checks.prefixing(f"{env.CLUSTER}: "):
        for key, value in document.items():
            if key not in ENCODED:
                raise ClusterError(f"Unknown key {brief(key)}. {checks.suggest(key, ENCODED)}")
            if key in roles.JOBS:
                document[key] = spec_from_table(key, value)
    return document


def encode(arguments: Mapping[str, Any], defaults: Mapping[str, Any], implied: Mapping[str, Any]) -> str:
    """Return a cluster's arguments as JSON, or "" if they are those `implied` by its rank and world size."""
    if all(arguments[key] == implied[key] for key in ENCODED):
        return ""
    always = ("mode", "job", "task", "worker")
    document = {key: arguments[key] for key in ENCODED if arguments[key] != defaults[key] or key in always}
    text = json.dumps(document, separators=(",", ":"), default=lambda spec: checks.changed(spec, JobSpec()))
    if len(text) > _MAX_VARIABLE_BYTES:
        raise ClusterError(
            f"The cluster's description takes {len(text)} bytes, and a variable holds {_MAX_VARIABLE_BYTES}. "
            "Let each task call Cluster.from_file(path).for_task(job, index) instead."
        )
    return text
