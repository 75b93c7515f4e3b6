"""Ray Train starts the job. Its cluster has a network namespace to itself, so it can reach nothing else."""

import json
import sys
from pathlib import Path

import pytest
from example_runs import losses
from launching import output_of
from network_hosts import network_hosts

BACKENDS = ["torch", "jax", "tensorflow"]
ENVIRON = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
"""The second keeps Ray on loopback, on Linux too."""


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ray")
    with network_hosts(1) as hosts:
        program = sys.executable, Path(__file__).with_name("ray_jobs.py"), folder, *BACKENDS
        output_of(*hosts.inside(0, *program), environ=ENVIRON, start_new_session=True)
    return json.loads((folder / "results.json").read_text())


@pytest.mark.parametrize("backend", BACKENDS)
def test_two_workers_match_one_process(results, backend):
    (final,) = results[backend]["losses"]  # Workers that each took themselves for a job would both print.
    assert float(final) == pytest.approx(losses(backend, 1)[1], rel=1e-4)


def test_ray_restarts_a_job_that_lost_a_worker_and_it_resumes(results):
    assert results["torch"]["resumed"]
