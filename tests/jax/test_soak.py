import pytest
from soak_checks import soak


@pytest.mark.full
def test_many_mixed_collectives_leave_nothing_behind(monkeypatch):
    soak("jax", 20_000, monkeypatch)
