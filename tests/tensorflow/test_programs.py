"""The examples, the manual's samples and the commands, run as a user does."""

from pathlib import Path

import pytest
from bench_runs import bench_test, tune_test
from doc_samples import samples_test
from example_runs import pipeline_test, reduction_test, training_test
from launcher_runs import launcher_tests
from preempted_jobs import lose_a_rank
from role_runs import example_test, hosts_test, restart_test, synchronous_test
from server_jobs import jobs_test

test_a_sample_runs = samples_test("tensorflow", [(1, 1)], dear=[(2, 1)])

test_bench_prints_a_row_for_each_size = pytest.mark.full(bench_test("tensorflow"))
test_tune_prints_the_fastest_spec = pytest.mark.full(tune_test("tensorflow"))

# Without --full, the run on two hosts below stands for it.
test_the_loss_falls_and_equals_that_of_one_process = training_test("tensorflow", in_ci=False)
test_the_pipeline_equals_its_stages_in_sequence = pytest.mark.full(pipeline_test("tensorflow", 2, 2))
test_reduction_options, test_compaction_and_deferral_converge = reduction_test("tensorflow")


def slots_of(path):
    return [f"adam/sequential_{path.replace('.', '_')}_{slot}" for slot in ("momentum", "velocity")]


test_server_job = jobs_test(
    Path(__file__).with_name("tensorflow_server_jobs.py"),
    quick=["training", "resuming", "placement_in_one_process", "killed_server", "killed_worker"],
)
# In bytes: 256, 128, 4096, 128, 384 and 12.
test_the_example_with_servers = pytest.mark.full(example_test("tensorflow", [0, 1, 1, 0, 0, 0], slots_of))
test_a_restarted_job_resumes = restart_test("tensorflow")
test_the_same_script_runs_in_sync_mode = pytest.mark.full(synchronous_test("tensorflow"))
test_servers_on_two_hosts = hosts_test("tensorflow")

TestLaunchers = launcher_tests("tensorflow", "tensorflow:function")


@pytest.mark.full
def test_a_rank_that_dies_during_an_asynchronous_save_is_named(tmp_path):
    lose_a_rank(tmp_path, "tensorflow", 1)
