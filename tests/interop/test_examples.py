import pytest
from example_runs import losses
from launcher_runs import check_launcher

others = pytest.mark.parametrize("backend", ["jax", "tensorflow"])


@others
def test_the_frameworks_reach_the_same_loss(backend):
    assert losses(backend, 1) == pytest.approx(losses("torch", 1), rel=1e-3)


@others
@pytest.mark.full
def test_torchrun_starts_the_other_frameworks_too(backend):
    check_launcher(backend, "torchrun")
