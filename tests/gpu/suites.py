"""The tests that every framework takes on GPUs."""

import sys
from pathlib import Path

import pytest
from conformance_jobs import conformance_test
from fault_suite import fault_tests
from launching import output_of

FAULTS = [
    "exception-collective-engine-rank1",
    "exit-collective-engine-rank1",
    "kill-collective-engine-rank0-saves",
    "kill-data-engine-rank1",
    "kill-fsdp-engine-rank1",
    "kill-tensor-engine-rank1",
    "skip-collective-engine-rank1",
    "stop-collective-engine-rank0",
    "ctrl-c-collective-engine-rank1",
]


def conformance(backend, tracer=None):
    jobs = {"processes": "1x1 2x1", "algorithms": "2x1", "sharding": "4x1"}
    return conformance_test(backend, jobs, tracer=tracer)


def faults(backend, tracer=None):
    return fault_tests(backend, FAULTS, tracer)


def steps(backend):
    @pytest.mark.parametrize("layout", ["data-parallel", "fsdp", "tensor-parallel"])
    def test(layout, pytestconfig, capsys):
        """The losses must be the peer's. The times are only shown, and mean little on a shared GPU."""
        script = Path(__file__).parents[1] / "benchmarks" / "run.py"
        tiny = ["--blocks=1", "--rounds=1"] * pytestconfig.getoption("--on-cpus")
        table = output_of(sys.executable, script, "-k", f"{backend}: Llama, {layout}, no shared", *tiny)
        assert f"| {backend} | Llama, {layout}" in table
        with capsys.disabled():
            print(table)

    return test
