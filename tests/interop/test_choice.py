import sys

import launching
import pytest


def run(code):
    return launching.run(sys.executable, "-c", code)


@pytest.mark.parametrize(
    ("imports", "backend"), [("torch", "torch"), ("flax.nnx", "jax"), ("keras", "tensorflow")]
)
def test_the_imported_framework_is_chosen(imports, backend):
    done = run(f"import {imports}, distcore; print(distcore.init().backend.name)")
    assert done.stdout.split()[-1:] == [backend], done.stderr


def test_with_none_imported_the_user_has_to_choose():
    assert (
        "Several backends are installed: jax, tensorflow, torch"
        in run("import distcore; distcore.init()").stderr
    )


def test_finding_the_backends_imports_no_framework():
    done = run(
        "import sys, distcore.cli, distcore.testing\n"
        "distcore.backend.discovery.discover()\n"
        "print(sorted({'torch', 'jax', 'tensorflow', 'keras'} & set(sys.modules)))"
    )
    assert done.stdout == "[]\n", done.stderr


def test_doctor_starts_every_backend():
    done = run("import sys, distcore.cli; sys.exit(distcore.cli.main(['doctor']))")
    assert done.code == 0, done.stdout
    assert done.stdout.count("devices: ") == 4
