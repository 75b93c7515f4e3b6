"""The package of the guide for plugin authors, installed outside the checkout."""

import ast
import importlib
import re
import shutil

import pytest
from example_runs import EXAMPLES, ROOT
from installed import install, run_beside

from distcore.testing import PROCESS_SUITE, check_names

PACKAGE = EXAMPLES / "plugin"


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    install(PACKAGE, folder := tmp_path_factory.mktemp("installed"))
    return folder


@pytest.fixture
def site(installed, tmp_path):
    return shutil.copytree(installed, tmp_path, dirs_exist_ok=True)


def run_suite(site, options):
    done = run_beside(site, "-m", "distcore.testing", *options.split(), TMPDIR=str(site))
    return done.code, done.output


@pytest.mark.parametrize("job", ["-n 2 --no-shared-memory", pytest.param("-n 3", marks=pytest.mark.full)])
def test_it_passes_the_conformance_suite(site, job):
    code, output = run_suite(site, f"--backend mail {job}")
    assert code == 0, output
    passed = set(re.findall(r"(?m)^ok .* s  (\w+)$", output))
    assert set(check_names(PROCESS_SUITE)) - passed == {"mismatched_specs"}
    assert {"every_algorithm_between_processes", "every_algorithm_with_every_stage"} <= passed
    assert set(re.findall(r"(?m)^n/a .*\(needs (\w+)\)$", output)) == {"sharding", "checkpoints"}


def test_the_suite_tries_its_algorithm(site):
    chain = site / "distcore_mail" / "chain.py"
    chain.write_text(chain.read_text().replace("add=True", "add=False"))
    code, output = run_suite(site, "--backend numpy --devices-per-process 2 -k every_stage")
    assert code == 1
    assert "The schedule is not an all-reduce" in output


def test_its_engine_raises_when_a_rank_is_gone(site):
    (site / "job.py").write_text(
        "import os, distcore as dc\n"
        "rt = dc.init('mail')\n"
        "if rt.rank == 1: os._exit(3)\n"
        "rt.all_reduce(1.0, algorithm='native')\n"
    )
    command = "-m", "distcore", "run", "--no-pin", "-n", "2", site / "job.py"
    done = run_beside(site, *command, DISTCORE_CHECKS="0", TMPDIR=str(site))
    assert done.code == 3
    assert re.search(r"\[0\] \S*CommunicationError: .*Rank 1 has died", done.stderr), done.stderr


def test_it_imports_only_public_names():
    public = re.findall(r"(?m)^## (\S+)$", (ROOT / "docs" / "api.md").read_text())
    nodes = [
        node for file in PACKAGE.glob("distcore_mail/*.py") for node in ast.walk(ast.parse(file.read_text()))
    ]
    for node in nodes:
        if isinstance(node, ast.ImportFrom) and re.match(r"distcore(?!_mail)", node.module):
            assert node.module in public
            assert {alias.name for alias in node.names} <= set(importlib.import_module(node.module).__all__)


def test_the_suite_tells_a_failure_from_the_checks_that_it_cut_off(site):
    (site / "checks.py").write_text(
        "def check_absent(case): case.rt.variable([1.0])\n"
        "def check_fatal(case): import os; os._exit(1)\n"
        "def check_later(case): pass\n"
    )
    code, output = run_suite(site, f"--backend mail {site / 'checks.py'}")
    assert (code, output.splitlines()[-1]) == (1, "0 passed, 1 failed, 1 not applicable, 1 not run")
    assert re.search(r"(?m)^FAIL .* fatal$", output)
