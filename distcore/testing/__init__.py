"""The conformance suite, and a runner for it or for checks of your own, in a job of real processes.

A check is a function named ``check_*`` that takes a `Case`. Every rank runs every check, in order.
"""

from distcore.testing.case import Case
from distcore.testing.runner import (
    ALGORITHM_SUITE,
    CHECKPOINT_SUITE,
    LOOP_SUITE,
    PROCESS_SUITE,
    SHARDING_SUITE,
    SUITE,
    Report,
    check_names,
    run_checks,
)

__all__ = [
    "ALGORITHM_SUITE",
    "CHECKPOINT_SUITE",
    "LOOP_SUITE",
    "PROCESS_SUITE",
    "SHARDING_SUITE",
    "SUITE",
    "Case",
    "Report",
    "check_names",
    "run_checks",
]
