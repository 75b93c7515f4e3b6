"""The examples, the manual's samples and the commands, run as a user does."""

from pathlib import Path

import pytest
from bench_runs import bench_test, tune_test
from doc_samples import samples_test
from example_runs import pipeline_test, reduction_test, training_test
from role_runs import example_test, hosts_test, restart_test, synchronous_test
from server_jobs import jobs_test

test_a_sample_runs = samples_test("torch", [(2, 1)])

test_bench_prints_a_row_for_each_size = bench_test("torch")
test_tune_prints_the_fastest_spec = tune_test("torch")

test_the_loss_falls_and_equals_that_of_one_process = training_test("torch")
test_the_pipeline_equals_its_stages_in_sequence = pytest.mark.full(pipeline_test("torch", 3, 1))
test_reduction_options, test_compaction_and_deferral_converge = reduction_test("torch", in_ci=True)

test_server_job = jobs_test(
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
test_the_example_with_servers = example_test(
    "torch", [0, 1, 1, 0, 0, 0], lambda path: [f"{path}.exp_avg", f"{path}.exp_avg_sq"]
)
test_a_restarted_job_resumes = restart_test("torch")
test_the_same_script_runs_in_sync_mode = pytest.mark.full(synchronous_test("torch"))
test_servers_on_two_hosts = hosts_test("torch")
