import pytest
from conformance_jobs import QUICK_CODE


@pytest.fixture(scope="module", autouse=True)
def _quick_code(pytestconfig):
    with pytest.MonkeyPatch.context() as patch:
        if not pytestconfig.getoption("--full"):
            patch.setenv("XLA_FLAGS", QUICK_CODE, prepend=" ")
        yield
