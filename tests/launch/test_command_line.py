"""The arguments of `distcore run`."""

from importlib import metadata

import pytest

from distcore.cli import main


@pytest.mark.parametrize("as_module", [False, True])
def test_what_follows_the_program_reaches_it_untouched(jobs, capfd, as_module):
    script = jobs.script("print(sys.argv[1:], os.environ['DISTCORE_WORLD_SIZE'])")
    program = ["-m", script.removesuffix(".py")] if as_module else [script]
    words = ["--", "-n", "5", "--help", "--version", "-m", "--cp", "", "a b", "--"]
    assert main(["run", "-n", "1", *program, *words]) == 0
    assert capfd.readouterr().out == f"[0] {words} 1\n"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("-n 2 missing.py", "There is no script 'missing.py'"),
        ("-n 2 python script0.py", "Leave out the interpreter"),
        ("-n 2 -m missing.module", "There is no module 'missing.module'"),
        ("-n 2 .", "is a directory"),
        ("-n 2", "nothing to run"),
        ("script0.py", "one of the arguments -n/--processes --cluster is required"),
        ("-n two script0.py", "invalid int value: 'two'"),
        ("-n 0 script0.py", "processes is 0. Give a whole number from 1 to 256"),
        ("-n 257 script0.py", "processes is 257. Give a whole number from 1 to 256"),
        ("-n 2 --devices-per-process -1 script0.py", "devices per process is -1"),
    ],
)
def test_bad_arguments_get_a_message_and_code_2(jobs, capsys, words, message):
    jobs.script("")
    assert main(["run", *words.split()]) == 2
    assert message in capsys.readouterr().err


def test_too_few_descriptors_get_a_remedy(jobs):
    result = jobs.run("-n", "50", jobs.script(""), through=["sh", "-c", 'ulimit -n 64; exec "$@"', "sh"])
    assert result.returncode == 1
    assert result.stderr.endswith(b"Raise `ulimit -n` above 232.\n")


def test_the_launcher_starts_without_numpy(jobs):
    result = jobs.run("-n", "1", jobs.script(""), through=["env", "PYTHONPROFILEIMPORTTIME=1"])
    assert result.returncode == 0
    assert b"distcore.launch" in result.stderr
    assert b"numpy" not in result.stderr


def test_version(capsys):
    assert main(["--version"]) == 0
    assert capsys.readouterr().out == f"distcore {metadata.version('distcore')}\n"
