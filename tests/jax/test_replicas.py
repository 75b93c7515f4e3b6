from pathlib import Path

import pytest
from replica_jobs import replica_test

pytestmark = pytest.mark.full

test_replicas = replica_test("jax", 2, Path(__file__).with_name("drift_checks.py"))
