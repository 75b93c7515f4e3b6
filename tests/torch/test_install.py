"""The ways to install distcore, each ending with an example that runs outside the checkout."""

import shutil
import sys
import sysconfig

import pytest
from example_runs import ROOT, losses
from launching import output_of


@pytest.fixture
def source(tmp_path):
    leftovers = shutil.ignore_patterns(".*", "*.so", "*.egg-info", "__pycache__", "build", "dist", "tests")
    return shutil.copytree(ROOT, tmp_path / "source", ignore=leftovers)


def from_wheel(source):
    output_of(sys.executable, "-m", "build", source)  # Builds the wheel from the sdist, which checks both.
    return str(next(source.glob("dist/*.whl"))), {}


def from_git(source):
    output_of("git", "init", cwd=source)
    output_of("git", "add", ".", cwd=source)
    author = "-c", "user.name=test", "-c", "user.email=test@example.invalid"
    output_of("git", *author, "commit", "-m", "All", cwd=source)
    return f"distcore[torch] @ git+file://localhost{source}", {}


def without_a_compiler(source):
    return f"{source}[torch]", {"CC": str(source / "no-such-compiler")}


@pytest.mark.parametrize(
    "way", [from_wheel, pytest.param(from_git, marks=pytest.mark.full), without_a_compiler]
)
def test_an_example_runs(way, source, tmp_path):
    requirement, environ = way(source)
    output_of(sys.executable, "-m", "venv", "--without-pip", tmp_path / "env")
    python = str(tmp_path / "env" / "bin" / "python")
    # The new environment borrows this one's PyTorch, behind its own packages.
    (packages,) = tmp_path.glob("env/lib/python*/site-packages")
    pip = sys.executable, "-m", "pip", "--python", python
    output_of(*pip, "install", "--no-deps", "--no-compile", requirement, environ=environ)
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    shutil.rmtree(source)

    facts = output_of(
        python, "-c", "import distcore.comm.shm as s; print(s.__file__, s.probe())", cwd=tmp_path
    )
    assert facts.startswith(str(packages))
    assert facts.endswith(" None\n") == (way is not without_a_compiler)
    assert losses("torch", 2, python)[1] == pytest.approx(losses("torch", 1)[1], rel=1e-4)
