"""Plugins are real distributions in a temporary folder, found by a fresh interpreter."""

import functools

import pytest
from installed import run_with_plugin

HEADER = "from distcore.backend import BackendInfo, hookimpl\n@hookimpl\n"


def offering(arguments):
    return f"{HEADER}def distcore_backends(): return [BackendInfo({arguments})]"


@pytest.fixture
def python_with(tmp_path):
    return functools.partial(run_with_plugin, tmp_path)


def test_an_outside_plugin_adds_a_backend(python_with):
    plugin = offering("name='mine', factory='distcore_numpy.backend:NumpyBackend'")
    done = python_with(
        plugin, "-c", "import distcore; print(distcore.init().all_reduce(3))", DISTCORE_BACKEND="mine"
    )
    assert done.stdout == "3\n", done.stderr


@pytest.mark.parametrize(
    ("plugin", "cause"),
    [
        ("import no_such_module", "no_such_module"),
        ("raise SystemExit(3)", "SystemExit"),
        (f"{HEADER}def distcore_backend(): return []", "unknown hook"),
        (f"{HEADER}def distcore_backends(): return 1 / 0", "ZeroDivisionError"),
        (f"{HEADER}def distcore_backends(): return ['torch']", "BackendInfo"),
        (offering("name='numpy', factory='x:y'"), "already provides"),
    ],
)
def test_a_broken_plugin_is_reported_and_the_others_work(python_with, plugin, cause):
    done = python_with(
        plugin, "-c", "import distcore; print(distcore.init('numpy').rank); distcore.init('zextra')"
    )
    assert done.stdout == "0\n"
    assert "'zextra' is broken and left out" in done.stderr
    assert cause in done.stderr.splitlines()[-1]


def test_a_missing_framework_gives_the_command_that_installs_it(python_with):
    plugin = offering("name='mine', factory='x:y', requires='absent_framework', install='absent-framework'")
    for arguments in (
        ["-c", "import distcore; distcore.init('mine')"],
        ["-m", "distcore", "bench", "--backend=mine"],
    ):
        assert python_with(plugin, *arguments).stderr.endswith("pip install absent-framework\n")


def test_doctor_shows_what_works_and_what_does_not(python_with):
    done = python_with(offering("name='mine', factory='absent:Backend'"), "-m", "distcore", "doctor")
    rows = {line.split()[0]: line for line in done.stdout.splitlines()}
    assert done.code == 1
    assert "devices: cpu" in rows["numpy"]
    assert "broken" in rows["mine"]
    assert "No module named 'absent'" in rows["mine"]
    assert "in use" in rows["shared"]
    assert {"torch", "jax", "tensorflow"} < rows.keys()
