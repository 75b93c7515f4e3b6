"""The examples, the manual's samples and the commands, run as a user does."""

import sys
from pathlib import Path

import pytest
from bench_runs import bench_test, tune_test
from check_jobs import SUPPORT
from doc_samples import samples_test
from example_runs import pipeline_test, reduction_test, training_test
from launcher_runs import launcher_tests
from launching import output_of
from preempted_jobs import lose_a_rank
from role_runs import synchronous_test

test_a_sample_runs = samples_test("jax", [(1, 1)], dear=[(2, 1)])

test_bench_prints_a_row_for_each_size = pytest.mark.full(bench_test("jax"))
test_tune_prints_the_fastest_spec = pytest.mark.full(tune_test("jax"))

# Without --full, the run on two hosts below stands for it.
test_the_loss_falls_and_equals_that_of_one_process = training_test("jax", in_ci=False)
test_the_pipeline_equals_its_stages_in_sequence = pipeline_test("jax", 2, 2)
test_reduction_options, test_compaction_and_deferral_converge = reduction_test("jax")

test_an_evaluator_follows_synchronous_workers = synchronous_test("jax")


def test_placement():
    output_of(
        sys.executable, Path(__file__).with_name("jax_placement.py"), environ={"PYTHONPATH": str(SUPPORT)}
    )


TestLaunchers = launcher_tests("jax", "jax:jit")


@pytest.mark.full
def test_a_rank_that_dies_during_an_asynchronous_save_is_named(tmp_path):
    lose_a_rank(tmp_path, "jax", 1)
