import pytest
from launcher_runs import check_launcher


@pytest.mark.full
@pytest.mark.parametrize("backend", ["jax", "tensorflow"])
def test_torchrun_starts_the_other_frameworks_too(backend):
    check_launcher(backend, "torchrun")
