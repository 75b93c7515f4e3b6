import pytest
from preempted_jobs import lose_a_rank


@pytest.mark.full
def test_a_rank_that_dies_during_an_asynchronous_save_is_named(tmp_path):
    lose_a_rank(tmp_path, "tensorflow", 1)
