"""distcore is quiet unless it is asked."""

import ast
import sys
from pathlib import Path

import pytest
from launching import run

import distcore
from distcore.cli import main

# One process has no collectives to record, so the program records one itself.
PROGRAM = """
import distcore as dc
from distcore import activity
with dc.init("numpy"), activity.Span(0, "all_reduce", 8, "ring"):
    pass
"""


def test_a_job_is_quiet_by_default(jobs):
    result = jobs.run("-n", "1", jobs.script(PROGRAM))
    assert (result.returncode, result.stdout, result.stderr) == (0, b"", b"")


def test_the_option_shows_the_records_of_the_launcher_and_the_ranks(jobs):
    lines = jobs.run("-n", "1", "--log", "DEBUG", jobs.script(PROGRAM)).stderr.decode().splitlines()
    assert any(line.endswith("distcore INFO: attempt 0 starts rank 0") for line in lines)
    assert any(line.startswith("[0] ") and "distcore DEBUG: all_reduce of 8 bytes" in line for line in lines)


def test_the_programs_own_handlers_get_each_record_once():
    program = (
        "import logging; from distcore import logs; logs.configure('info'); "
        "logging.basicConfig(format='mine: %(message)s'); logging.getLogger('distcore').info('hello')"
    )
    assert run(sys.executable, "-c", program).stderr == "mine: hello\n"


def test_an_unknown_level_is_refused(jobs, capsys, monkeypatch):
    monkeypatch.setenv("DISTCORE_LOG", "debgu")
    assert main(["run", "-n", "1", jobs.script("")]) == 2
    assert "Did you mean 'debug'?" in capsys.readouterr().err


@pytest.mark.parametrize("package", ["", "_numpy", "_torch", "_jax", "_tensorflow"])
def test_only_commands_print(package):
    root = Path(__import__(f"{distcore.__name__}{package}").__file__).parent
    printing = {
        path.relative_to(root).parts[0]
        for path in root.rglob("*.py")
        if "print(" in (text := path.read_text())
        and any(isinstance(node, ast.Name) and node.id == "print" for node in ast.walk(ast.parse(text)))
    }
    assert printing <= {"cli", "testing"}
