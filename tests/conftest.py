import os
from pathlib import Path
from unittest import mock

import pytest
from check_jobs import SECONDS, SUPPORT

collect_ignore = ["gpu"]  # They fail without a GPU, so they run only when named.


def pytest_addoption(parser):
    parser.addoption(
        "--vectors",
        type=Path,
        default=os.environ.get("DISTCORE_VECTORS") or None,
        metavar="FILE",
        help="more worked cases for tests/test_vectors.py (default: $DISTCORE_VECTORS)",
    )
    parser.addoption("--full", action="store_true", help="also run the jobs that CI has no time for")


@pytest.fixture(scope="session", autouse=True)
def _quick_start(pytestconfig):
    with pytest.MonkeyPatch.context() as patch:
        if not pytestconfig.getoption("--full"):
            patch.setenv("PYTHONPATH", str(SUPPORT / "quick_start"), prepend=os.pathsep)
            # Idle threads that spin would take the cores from the tests that run beside these.
            patch.setenv("OMP_WAIT_POLICY", "passive")
            patch.setenv("OPENBLAS_THREAD_TIMEOUT", "4")
        yield


@pytest.fixture(scope="module", autouse=True)
def _own_environment():
    """`dc.init` sets variables, such as gloo's interface, that later jobs would inherit."""
    with mock.patch.dict(os.environ):
        yield


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--full"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("full")])
        items[:] = [item for item in items if not item.get_closest_marker("full")]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if call.when == "call":
        report.duration = item.stash.get(SECONDS, report.duration)
    return report
