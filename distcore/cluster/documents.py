"""A cluster's fields as plain values, which is how a file and an environment variable hold them."""

from collections.abc import Collection, Mapping
from typing import Any

import attrs

from distcore.cluster import checks, roles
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


def spec_to_table(spec: JobSpec) -> dict[str, Any]:
    """Return the fields that differ from their defaults."""
    default = JobSpec()
    return {key: getattr(spec, key) for key in SPEC_KEYS if getattr(spec, key) != getattr(default, key)}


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
