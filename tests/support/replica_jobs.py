"""Runs the checks of `check_replicas` on four devices of one backend."""

import functools
from pathlib import Path

import pytest

from distcore.testing import check_names, run_checks


def replica_test(backend, processes, *own_files):
    files = [Path(__file__).with_name("replica_checks.py"), *own_files]

    @functools.cache
    def report():
        return run_checks(
            backend, files, processes=processes, devices_per_process=4 // processes, timeout=600
        )

    @pytest.mark.parametrize("name", check_names(files))
    def test(name):
        report().require(name)

    return test
