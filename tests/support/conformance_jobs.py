"""Turns the conformance suite into pytest tests for one backend."""

from importlib import metadata

from check_jobs import SUPPORT, Job, checks_test

from distcore.testing import ALGORITHM_SUITE, LOOP_SUITE, PROCESS_SUITE, SHARDING_SUITE

# Later builds of XLA no longer know this flag, and abort on it.
_OLD_EMITTERS = any(each.version.startswith("0.10.") for each in metadata.distributions(name="jaxlib"))
QUICK_CODE = (
    "--xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1"
    + " --xla_cpu_use_fusion_emitters=false" * _OLD_EMITTERS
)
"""Half of a JAX job would go to optimising machine code, which has no bearing on how XLA splits a program."""

SUITES = {
    "processes": (*PROCESS_SUITE, SUPPORT / "sharded_guard_checks.py"),
    "sharding": (*SHARDING_SUITE, *LOOP_SUITE, SUPPORT / "two_axes_checks.py"),
    "algorithms": ALGORITHM_SUITE,
}
FULL = {
    "processes": "1x1 2x1 2x1-engine 3x1 3x1-engine 4x1 4x1-engine",
    "algorithms": "1x1 1x8 2x2 3x1 3x1-engine 4x1 4x1-engine",
}
"""What every framework runs with --full."""
STAGES = (
    "every_algorithm_with_every_stage",
    "packing_keeps_order_shape_and_dtype",
    "compaction_neither_overflows_nor_underflows",
    "error_feedback_makes_up_for_rounding",
    "deferral_keeps_a_copy_and_flushes",
)
"""The stages of `BatchAllReduce` are the core's work, which is the same in every job."""


def conformance_test(backend, always, full=None, tracer=None, slow=None, own=None):
    """`always` and `full` list the jobs of each of the `SUITES`. A job in several lists is launched once.

    ``3x2`` is three processes of two devices each, and ``-engine`` switches the shared-memory kernel off.
    `slow` lists the checks of a job that wait for --full, and `own` its files for this backend alone.
    """
    full = full or {}

    def files(table, job):
        return [file for suite in SUITES if job in table.get(suite, "").split() for file in SUITES[suite]]

    def describe(job):
        size, _, engine = job.partition("-")
        first, size = files(always, job), map(int, size.split("x"))
        first += (own or {}).get(job, ())
        rest = [file for file in files(full, job) if file not in first]
        return Job(backend, first, *size, not engine, tracer, full=rest, slow=(slow or {}).get(job, ()))

    return checks_test(*map(describe, sorted(set(" ".join([*always.values(), *full.values()]).split()))))
