"""Runs the checks of `check_replicas` on four devices of one backend."""

from check_jobs import SUPPORT, Job, checks_test


def replica_test(backend, processes, *own_files):
    return checks_test(Job(backend, [SUPPORT / "replica_checks.py", *own_files], processes, 4 // processes))
