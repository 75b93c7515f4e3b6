from pathlib import Path

import pytest
from role_runs import example_test, hosts_test, restart_test, synchronous_test
from server_jobs import jobs_test

test_job = jobs_test(
    Path(__file__).with_name("torch_server_jobs.py"),
    quick=[
        "training",
        "resuming",
        "started_in_a_handler",
        "placement_in_one_process",
        "killed_server",
        "killed_worker",
        "missing_gpu",
    ],
)
# In bytes: 256, 128, 4096, 128, 384 and 12.
test_example = example_test(
    "torch", [0, 1, 1, 0, 0, 0], lambda path: [f"{path}.exp_avg", f"{path}.exp_avg_sq"]
)
test_a_restarted_job_resumes = restart_test("torch")
test_the_same_script_runs_in_sync_mode = pytest.mark.full(synchronous_test("torch"))
test_two_hosts = hosts_test("torch")
