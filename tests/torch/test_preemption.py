import signal

import pytest
from preempted_jobs import lose_a_rank, lose_a_rank_in_a_load, preempt

LOADER = """
import time
import torch

class Slow:
    def __len__(self):
        return 100_000

    def __getitem__(self, index):
        time.sleep(0.01)
        return index

def loader():
    options = {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": METHOD}
    return torch.utils.data.DataLoader(Slow(), 2, **options)
"""
INPUTS = {
    "batches": "batches = lambda rt: rt.shard_batches(loader())",
    "early": "early = lambda rt: iter(loader())",
}


@pytest.mark.parametrize(
    ("source", "method", "number"),
    [
        ("early", "fork", signal.SIGTERM),
        pytest.param("batches", "fork", signal.SIGUSR1, marks=pytest.mark.full),
        pytest.param("batches", "spawn", signal.SIGTERM, marks=pytest.mark.full),
        pytest.param("batches", "forkserver", signal.SIGTERM, marks=pytest.mark.full),
    ],
)
def test_loader_workers_outlive_the_signal_until_the_job_has_saved(tmp_path, source, method, number):
    preempt(tmp_path, "torch", f"METHOD = {method!r}{LOADER}{INPUTS[source]}", number)


@pytest.mark.parametrize("victim", [pytest.param(0, marks=pytest.mark.full), 1])
def test_a_rank_that_dies_during_an_asynchronous_save_is_named(tmp_path, victim):
    lose_a_rank(tmp_path, "torch", victim)


@pytest.mark.full
def test_a_rank_finishes_its_own_load_when_another_dies(tmp_path):
    lose_a_rank_in_a_load(tmp_path, "torch")
